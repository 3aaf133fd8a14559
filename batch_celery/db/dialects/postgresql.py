"""PostgreSQL."""

from batch_celery.db.dialects.base import Dialect


class PostgreSQL(Dialect):
    names = ("postgresql",)
    has_notifications = can_select_and_update_at_once = True
