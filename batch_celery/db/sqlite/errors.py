"""What SQLite's errors mean."""

from sqlalchemy.exc import DataError, DBAPIError

from batch_celery.db.error_codes import ErrorClass, ErrorCodes, standard_class


class SQLiteErrors(ErrorCodes):
    unfit_messages = ("Error binding parameter", "malformed JSON")

    def recognises(self, cause: BaseException | None) -> bool:
        # SQLITE_ERROR is the code of everything that has no code of its own, so only its message can tell.
        return _name_of(cause).startswith(("SQLITE_MISMATCH", "SQLITE_CONSTRAINT"))

    def class_of(self, error: DBAPIError) -> ErrorClass:
        is_wrong_type = _name_of(error.orig) in ("SQLITE_MISMATCH", "SQLITE_CONSTRAINT_DATATYPE")
        return DataError if is_wrong_type else standard_class(error)

    def is_contention(self, cause: BaseException | None) -> bool:
        return _name_of(cause).startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


def _name_of(cause: BaseException | None) -> str:
    return getattr(cause, "sqlite_errorname", "")
