"""Recognising lost connections and contention for locks."""

from sqlalchemy.exc import DBAPIError

from batch_celery.db.dialects import DIALECTS
from batch_celery.errors import RepositoryUnavailable, WaitTimeout


class Busy(RepositoryUnavailable):
    """A lock is held by someone else, and the caller chose not to wait."""


class NoConnection(RepositoryUnavailable):
    """No connection could be made, as opposed to one that was made and then lost."""


class ReadOnly(RepositoryUnavailable):
    """The server refused to write, as a primary does once it has been demoted. The transaction had no effect."""


class TablesLocked(RepositoryUnavailable):
    """The repository cannot be read, because another session has locked whole tables."""


class WaitUnanswered(WaitTimeout, RepositoryUnavailable):
    """A wait timed out, and the database could not be asked whether the execution had ended."""


def is_contention(error: BaseException) -> bool:
    """Whether a transaction lost out to another one, so that the same work may succeed later."""
    if isinstance(error, Busy):
        return True
    cause = error.orig if isinstance(error, DBAPIError) else error
    return any(dialect.errors.is_contention(cause) for dialect in DIALECTS)


def is_disconnect(error: BaseException) -> bool:
    return isinstance(error, DBAPIError) and error.connection_invalidated


def is_read_only(error: BaseException) -> bool:
    cause = error.orig if isinstance(error, DBAPIError) else error
    return any(dialect.errors.is_read_only(cause) for dialect in DIALECTS)
