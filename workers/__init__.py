"""A deployable Celery app with example jobs: `celery -A workers worker`."""

from workers import close_day, import_csv, reconcile, schedule
from workers.app import app, batch

__all__ = ["app", "batch", "close_day", "import_csv", "reconcile", "schedule"]
