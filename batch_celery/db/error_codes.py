"""What a database's errors mean. Each dialect has a subclass of `ErrorCodes`."""

from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

ErrorClass = type[DBAPIError] | None
"""IntegrityError for a row that breaks a rule, and DataError for a value that does not fit."""

FAULT_STATES = ("08", "25", "28", "40", "42", "53", "55P03", "57", "58", "XX")
"""The SQLSTATEs of connections, permissions, locks, resources and faulty SQL. They never blame a row."""

ROLLED_BACK = "batch_rolled_back"
"""The attribute with which a driver marks an exception if the error rolled back the whole transaction."""


class ErrorCodes:
    """A `cause` is a driver's own exception. It may come from another database, and the answer is then False."""

    unfit_messages: tuple[str, ...] = ()
    """Parts of the messages with which the database or its drivers refuse a value, where no error code says so."""

    def recognises(self, cause: BaseException | None) -> bool:
        """Whether this database raised the error, with a code that `class_of` can judge it by."""
        raise NotImplementedError

    def class_of(self, error: DBAPIError) -> ErrorClass:
        """The class that a recognised error should have. None leaves it as it is."""
        raise NotImplementedError

    def is_contention(self, cause: BaseException | None) -> bool:
        """Whether it is a deadlock, a serialization failure or a lock time-out."""
        raise NotImplementedError

    def is_read_only(self, cause: BaseException | None) -> bool:
        """Whether the server refused a write because it, or the session, is read-only."""
        return False


def sqlstate_of(cause: BaseException | None) -> str:
    """The error's SQLSTATE, or an empty string."""
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or ""


def standard_class(error: DBAPIError) -> ErrorClass:
    """The class by the SQL standard and by the driver's own choice, which hold on every database."""
    if isinstance(error, DataError) or sqlstate_of(error.orig).startswith("22"):
        return DataError
    return IntegrityError if isinstance(error, IntegrityError) else None
