"""Recognising lost connections and contention for locks."""

from sqlalchemy.exc import DBAPIError

from batch_celery.errors import RepositoryUnavailable, WaitTimeout

# Deadlock, serialization failure and lock time-out.
_POSTGRESQL_CONTENTION = ("40001", "40P01", "55P03")
_MYSQL_CONTENTION = (1205, 1213, 3572)
# A read-only transaction, a read-only server, and an option that forbids the statement, which may be --read-only.
_MYSQL_READ_ONLY = (1792, 1836, 1290)


class Busy(RepositoryUnavailable):
    """A lock is held by someone else, and the caller chose not to wait."""


class NoConnection(RepositoryUnavailable):
    """No connection could be made, as opposed to one that was made and then lost."""


class ReadOnly(RepositoryUnavailable):
    """The server refused to write, as a primary does once it has been demoted. The transaction had no effect."""


class TablesLocked(RepositoryUnavailable):
    """The repository cannot be read, because another session has locked whole tables."""


class WaitUnanswered(WaitTimeout, RepositoryUnavailable):
    """The time was up, and the database could not say whether the execution had ended."""


def is_contention(error: BaseException) -> bool:
    """Whether a transaction lost out to another one, so that the same work may succeed later."""
    if isinstance(error, Busy):
        return True
    cause = error.orig if isinstance(error, DBAPIError) else error
    return (
        getattr(cause, "sqlstate", None) in _POSTGRESQL_CONTENTION
        or mysql_code(cause) in _MYSQL_CONTENTION
        or getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
    )


def is_disconnect(error: BaseException) -> bool:
    return isinstance(error, DBAPIError) and error.connection_invalidated


def is_read_only(error: BaseException) -> bool:
    cause = error.orig if isinstance(error, DBAPIError) else error
    if mysql_code(cause) in _MYSQL_READ_ONLY:
        return "read-only" in str(cause).lower().replace(" ", "-")
    return getattr(cause, "sqlstate", None) == "25006"


def mysql_code(error: BaseException | None) -> object:
    return error.args[0] if error and error.args and type(error).__module__.startswith("pymysql") else None
