"""What PostgreSQL's errors mean."""

from typing import Any

from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, OperationalError

from batch_celery.db.error_codes import FAULT_STATES, ErrorClass, ErrorCodes, sqlstate_of, standard_class

READ_ONLY = "25006"
_CONTENTION = ("40001", "40P01", "55P03")  # Serialization failure, deadlock and lock time-out.
_BROKEN_RULES = ("23", "44", "P0")  # Constraints, a view's CHECK OPTION, and PL/pgSQL's RAISE, ASSERT and STRICT.
_SEQUENCE_USED_UP = "2200H"
_LIMIT_EXCEEDED = "54000"


class PostgreSQLErrors(ErrorCodes):
    unfit_messages = ("cannot adapt type", "can't adapt type", "cannot contain NUL")

    def recognises(self, cause: BaseException | None) -> bool:
        return bool(sqlstate_of(cause)) and hasattr(cause, "diag")

    def class_of(self, error: DBAPIError) -> ErrorClass:
        cause: Any = error.orig
        if (state := sqlstate_of(cause)) == _SEQUENCE_USED_UP:
            return OperationalError
        return standard_class(error) or _class_by_source(state, cause.diag.source_function or "")

    def is_contention(self, cause: BaseException | None) -> bool:
        return sqlstate_of(cause) in _CONTENTION

    def is_read_only(self, cause: BaseException | None) -> bool:
        return sqlstate_of(cause) == READ_ONLY


def _class_by_source(state: str, function: str) -> ErrorClass:
    """`function` is the server's C function that raised the error. It tells apart errors with the same SQLSTATE."""
    # A trigger may raise any SQLSTATE.
    is_from_trigger = function == "exec_stmt_raise" and not state.startswith(FAULT_STATES)
    # A row security policy rejects a row with the SQLSTATE of a missing privilege.
    if state.startswith(_BROKEN_RULES) or is_from_trigger or function == "ExecWithCheckOptions":
        return IntegrityError
    if function == "prssyntaxerror":  # A malformed tsvector has the SQLSTATE of malformed SQL.
        return DataError
    # A value is past a limit, such as an index row's size. Running out of transaction ids has the same SQLSTATE.
    return DataError if state == _LIMIT_EXCEEDED and not function.startswith("GetNew") else None
