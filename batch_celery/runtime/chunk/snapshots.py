"""`items.sql.orm_writer` still imports this name from here."""

from batch_celery.runtime.undo.snapshots import IMMUTABLE as IMMUTABLE
