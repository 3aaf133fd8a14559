"""SQLite."""

from batch_celery.db.dialects.base import Dialect


class SQLite(Dialect):
    names = ("sqlite",)
    has_server = False
    has_one_writer = reuses_rolled_back_ids = begin_takes_write_lock = True
