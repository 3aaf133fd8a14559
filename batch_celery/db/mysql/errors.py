"""What the errors of MariaDB and MySQL mean."""

from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, OperationalError

from batch_celery.db.error_codes import FAULT_STATES, ErrorClass, ErrorCodes, sqlstate_of, standard_class

_DRIVER_PACKAGES = ("pymysql", "MySQLdb")
"""The drivers whose exceptions have the server's error code as their first argument."""

_CONTENTION = (1205, 1213, 3572)  # Lock time-out, deadlock and NOWAIT.
# A read-only transaction, a read-only server, and an option that forbids the statement, which may be --read-only.
_READ_ONLY = (1792, 1836, 1290)
_BROKEN_RULES = {
    1364,  # No value for a NOT NULL column.
    1369,  # A view's CHECK OPTION.
    1423,  # As 1364, through a view.
    1526,  # No partition for the value.
    1643,  # SIGNAL of "not found".
    1644,  # SIGNAL.
    3819,  # MySQL's CHECK.
    4025,  # MariaDB's CHECK.
}
_UNFIT_VALUES = {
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
_MIXED_COLLATIONS = (1267, 1270)
_FAULTS = (167, 1052)  # AUTO_INCREMENT is used up; a column's name is ambiguous. Their SQLSTATEs blame the row.


class MySQLErrors(ErrorCodes):
    unfit_messages = ("can not be used with MySQL",)

    def recognises(self, cause: BaseException | None) -> bool:
        return _code_of(cause) is not None

    def class_of(self, error: DBAPIError) -> ErrorClass:
        code, state = _code_of(error.orig), sqlstate_of(error.orig)
        if code in _FAULTS:
            return OperationalError
        if code in _UNFIT_VALUES:
            return DataError
        if standard := standard_class(error):
            return standard
        if state.startswith(("23", "45")) or (code in _BROKEN_RULES and not state.startswith(FAULT_STATES)):
            return IntegrityError
        # A column was compared with text that its character set cannot hold.
        return DataError if code in _MIXED_COLLATIONS and "COERCIBLE" in str(error.orig) else None

    def is_contention(self, cause: BaseException | None) -> bool:
        return _code_of(cause) in _CONTENTION

    def is_read_only(self, cause: BaseException | None) -> bool:
        return _code_of(cause) in _READ_ONLY and "read-only" in str(cause).lower().replace(" ", "-")


def _code_of(cause: BaseException | None) -> int | None:
    if cause is None or not cause.args or not type(cause).__module__.startswith(_DRIVER_PACKAGES):
        return None
    return cause.args[0] if isinstance(cause.args[0], int) else None
