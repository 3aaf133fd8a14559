"""Telling the database's troubles from the data's."""

from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

from batch_celery.errors import RepositoryUnavailable
from batch_celery.model.results import causes

# Deadlock, serialization failure and lock time-out.
_POSTGRESQL_CONTENTION = ("40001", "40P01", "55P03")
_MYSQL_CONTENTION = (1205, 1213, 3572)
# PyMySQL raises OperationalError for these faults of a row too: a missing or malformed value, a CHECK, a SIGNAL.
_MYSQL_BAD_DATA = (1292, 1364, 1365, 1644, 1690, 3140, 3819, 4025)


class Busy(RepositoryUnavailable):
    """A lock is held by someone else, and the caller chose not to wait."""


class NoConnection(RepositoryUnavailable):
    """No connection could be made, as opposed to one that was made and then lost."""


def is_contention(error: BaseException) -> bool:
    """Whether a transaction lost out to another one, so that the same work may succeed later."""
    if isinstance(error, Busy):
        return True
    cause = error.orig if isinstance(error, DBAPIError) else error
    return (
        getattr(cause, "sqlstate", None) in _POSTGRESQL_CONTENTION
        or _mysql_code(cause) in _MYSQL_CONTENTION
        or getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
    )


def is_disconnect(error: BaseException) -> bool:
    return isinstance(error, DBAPIError) and error.connection_invalidated


def is_environmental(error: BaseException) -> bool:
    """Whether an error says something about a connection, a lock or a disk, and nothing about the item at hand."""
    for link in causes(error):
        if isinstance(link, ConnectionError | MemoryError | RepositoryUnavailable) or is_disconnect(link):
            return True
        if isinstance(link, OperationalError | InterfaceError):
            # Class 54 is a value past one of PostgreSQL's limits.
            too_large = str(getattr(link.orig, "sqlstate", "")).startswith("54")
            return not too_large and _mysql_code(link.orig) not in _MYSQL_BAD_DATA
    return False


def _mysql_code(error: BaseException | None) -> object:
    return error.args[0] if error and error.args and type(error).__module__.startswith("pymysql") else None
