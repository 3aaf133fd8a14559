"""The `celery batch` commands."""
