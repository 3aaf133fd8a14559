"""Telling a row that the database rejects from a fault of the database itself.

The drivers disagree: a failed CHECK is an OperationalError in PyMySQL, and a trigger's error is a ProgrammingError in
psycopg. Here a row that breaks a rule becomes an IntegrityError, and a value that does not fit becomes a DataError.
"""

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError, StatementError

from batch_celery.db.dialects import DIALECTS
from batch_celery.db.error_codes import ROLLED_BACK, ErrorClass, standard_class
from batch_celery.db.faults import is_disconnect
from batch_celery.errors import RepositoryUnavailable
from batch_celery.model.results import causes

CONVERSION_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError)
"""What a SQLAlchemy type raises for a value that it cannot convert."""

_UNFIT_MESSAGES = tuple(text for dialect in DIALECTS for text in dialect.errors.unfit_messages)


class DataError(sa.exc.DataError, ValueError):
    """A value does not fit. `Skip(ValueError)` covers it too, whether the database or Python noticed."""


def watch(engine: sa.Engine) -> None:
    """Make a SQLAlchemy engine raise the same class for the same rejection, whatever its database."""
    sa.event.listen(engine, "handle_error", _reclassify, retval=True)


def is_environmental(error: BaseException) -> bool:
    """Whether an error is about a connection, a lock, a disk, a permission or the schema, and not about an item."""
    for link in causes(error):
        if isinstance(link, ConnectionError | MemoryError | RepositoryUnavailable) or is_disconnect(link):
            return True
        if isinstance(link, DBAPIError):
            return class_of(link) not in (DataError, IntegrityError)
    return False


def cause_of_rollback(error: BaseException) -> IntegrityError | None:
    """The rejection among the causes of `error` that rolled back the whole transaction, as RAISE(ROLLBACK) does."""
    rejections = (link for link in causes(error) if isinstance(link, IntegrityError))
    return next((each for each in rejections if getattr(each.orig, ROLLED_BACK, False)), None)


def _reclassify(context: sa.engine.ExceptionContext) -> BaseException | None:
    error, cause = context.sqlalchemy_exception, context.original_exception
    if context.is_disconnect:
        return None
    kind: ErrorClass
    if isinstance(error, DBAPIError):
        kind = class_of(error)
    else:
        # SQLAlchemy wraps what a type raises, but not what a driver raises as it encodes a value.
        unfit = CONVERSION_ERRORS if isinstance(error, StatementError) else (UnicodeEncodeError, OverflowError)
        kind = DataError if isinstance(cause, unfit) or (isinstance(cause, ValueError) and _says_unfit(cause)) else None
    if kind is None or isinstance(error, kind):
        return None
    is_many = isinstance(context.parameters, list)
    return kind(context.statement, context.parameters, cause, code=kind.code, ismulti=is_many)


def _says_unfit(cause: BaseException | None) -> bool:
    return any(text in str(cause) for text in _UNFIT_MESSAGES)


def class_of(error: DBAPIError) -> ErrorClass:
    """The class that the error should have, or None for a fault whose class may stay."""
    # The error may be from a connection of the user's own, so any dialect may be the one that knows it.
    codes = next((dialect.errors for dialect in DIALECTS if dialect.errors.recognises(error.orig)), None)
    if codes is not None:
        found = codes.class_of(error)
    else:
        found = standard_class(error) or (DataError if _says_unfit(error.orig) else None)
    return DataError if found is sa.exc.DataError else found
