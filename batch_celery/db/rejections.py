"""Telling a row that the database rejects from a fault of the database itself.

The drivers disagree: a failed CHECK is an OperationalError in PyMySQL, and a trigger's error is a ProgrammingError in
psycopg. Here a row that breaks a rule becomes an IntegrityError, and a value that does not fit becomes a DataError.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError, OperationalError, StatementError

from batch_celery.db import packets
from batch_celery.db.faults import is_disconnect, mysql_code
from batch_celery.errors import RepositoryUnavailable
from batch_celery.model.results import causes

CONVERSION_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError)
"""What a SQLAlchemy type raises for a value that it cannot convert."""

# The drivers and SQLite refuse some values with no error code of their own.
_UNFIT_MESSAGES = ("cannot adapt type", "Error binding parameter", "can not be used with MySQL", "malformed JSON")

# A trigger may raise any SQLSTATE. These stand for connections, permissions, locks, resources and faulty SQL.
_FAULT_STATES = ("08", "25", "28", "40", "42", "53", "55P03", "57", "58", "XX")
_POSTGRESQL_RULES = ("23", "44", "P0")  # Constraints, a view's CHECK OPTION, and PL/pgSQL's RAISE, ASSERT and STRICT.
_SEQUENCE_USED_UP = "2200H"

_MYSQL_RULES = {
    1364,  # No value for a NOT NULL column.
    1369,  # A view's CHECK OPTION.
    1423,  # As 1364, through a view.
    1526,  # No partition for the value.
    1643,  # SIGNAL of "not found".
    1644,  # SIGNAL.
    3819,  # MySQL's CHECK.
    4025,  # MariaDB's CHECK.
}
_MYSQL_VALUES = {
    1118,  # The row is too large.
    1292,  # A malformed value.
    1300,  # Bytes that are not text.
    1301,  # A function's result is larger than max_allowed_packet.
    1365,  # Division by zero.
    1411,  # A function cannot read the value.
    1690,  # A result is out of range.
    1977,  # The character set lacks a character.
    3140,  # Malformed JSON.
}
_MYSQL_MIXED_COLLATIONS = (1267, 1270)
_MYSQL_FAULTS = (167, 1052)  # AUTO_INCREMENT is used up; a column's name is ambiguous. Their SQLSTATEs blame the row.

_ROLLED_BACK = "batch_rolled_back"


class DataError(sa.exc.DataError, ValueError):
    """A value does not fit. `Skip(ValueError)` covers it too, whether the database or Python noticed."""


def watch(engine: sa.Engine) -> None:
    """Make the engine raise the same class for the same rejection, whatever its database."""
    sa.event.listen(engine, "handle_error", _reclassify, retval=True)
    if engine.dialect.name == "sqlite":
        sa.event.listen(engine, "handle_error", _note_rollback)
    if engine.dialect.driver == "pymysql":
        sa.event.listen(engine, "connect", lambda raw, _: packets.limit_statements(raw))


def is_environmental(error: BaseException) -> bool:
    """Whether an error is about a connection, a lock, a disk, a permission or the schema, and not about an item."""
    for link in causes(error):
        if isinstance(link, ConnectionError | MemoryError | RepositoryUnavailable) or is_disconnect(link):
            return True
        if isinstance(link, DBAPIError):
            return _class_of(link) not in (DataError, IntegrityError)
    return False


def cause_of_rollback(error: BaseException) -> IntegrityError | None:
    """The rejection behind `error` that took the whole transaction with it, as SQLite's RAISE(ROLLBACK) does."""
    rejections = (link for link in causes(error) if isinstance(link, IntegrityError))
    return next((each for each in rejections if getattr(each.orig, _ROLLED_BACK, False)), None)


def _note_rollback(context: sa.engine.ExceptionContext) -> None:
    if isinstance(context.sqlalchemy_exception, IntegrityError) and context.connection is not None:
        raw: Any = context.connection.connection.dbapi_connection
        setattr(context.original_exception, _ROLLED_BACK, not raw.in_transaction)


def _reclassify(context: sa.engine.ExceptionContext) -> BaseException | None:
    error, cause = context.sqlalchemy_exception, context.original_exception
    if context.is_disconnect:
        return None
    kind: type[DBAPIError] | None
    if isinstance(error, DBAPIError):
        kind = _class_of(error)
    else:
        # SQLAlchemy wraps what a type raises, but not what a driver raises as it encodes a value.
        unfit = CONVERSION_ERRORS if isinstance(error, StatementError) else (UnicodeEncodeError, OverflowError)
        kind = DataError if isinstance(cause, unfit) else None
    if kind is None or isinstance(error, kind):
        return None
    is_many = isinstance(context.parameters, list)
    return kind(context.statement, context.parameters, cause, code=kind.code, ismulti=is_many)


def _class_of(error: DBAPIError) -> type[DBAPIError] | None:
    """The class that the error should have, or None for a fault whose class may stay."""
    cause: Any = error.orig
    state, code = getattr(cause, "sqlstate", None) or "", mysql_code(cause)
    if state == _SEQUENCE_USED_UP or code in _MYSQL_FAULTS:
        return OperationalError
    if getattr(cause, "sqlite_errorname", "") in ("SQLITE_MISMATCH", "SQLITE_CONSTRAINT_DATATYPE"):
        return DataError
    if isinstance(error, sa.exc.DataError) or state.startswith("22") or code in _MYSQL_VALUES:
        return DataError
    if isinstance(error, IntegrityError):
        return IntegrityError
    if isinstance(code, int):
        return _mysql_class(code, state, str(cause))
    if state and hasattr(cause, "diag"):
        return _postgresql_class(state, cause.diag.source_function or "")
    return DataError if any(text in str(cause) for text in _UNFIT_MESSAGES) else None


def _postgresql_class(state: str, function: str) -> type[DBAPIError] | None:
    is_raised = function == "exec_stmt_raise" and not state.startswith(_FAULT_STATES)
    # A row security policy rejects a row with the SQLSTATE of a missing privilege.
    if state.startswith(_POSTGRESQL_RULES) or is_raised or function == "ExecWithCheckOptions":
        return IntegrityError
    if function == "prssyntaxerror":  # A malformed tsvector has the SQLSTATE of malformed SQL.
        return DataError
    # A value past a limit, such as an index row's size. Running out of transaction ids has the same SQLSTATE.
    return DataError if state == "54000" and not function.startswith("GetNew") else None


def _mysql_class(code: int, state: str, message: str) -> type[DBAPIError] | None:
    if state.startswith(("23", "45")) or (code in _MYSQL_RULES and not state.startswith(_FAULT_STATES)):
        return IntegrityError
    # A column was compared with text that its character set cannot hold.
    return DataError if code in _MYSQL_MIXED_COLLATIONS and "COERCIBLE" in message else None
