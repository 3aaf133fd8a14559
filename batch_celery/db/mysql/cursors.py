"""What the cursors of PyMySQL and mysqlclient have in common."""

import re
from functools import cache
from typing import Any

from batch_celery.db.mysql import packets

_VALUE = r"\s*+%(?:\([^)]++\))?s\s*+"
_NO_VALUES = r"(?:[^%]|%%)"
# An INSERT whose row can be repeated. The drivers' own pattern takes exponential time if it does not match.
_INSERT = re.compile(
    rf"\s*((?:INSERT|REPLACE)\b{_NO_VALUES}+?\bVALUES?\s*+)(\({_VALUE}(?:,{_VALUE})*+\))"
    rf"(\s*+(?:(?:AS\s|ON\s+DUPLICATE){_NO_VALUES}*?)?)[;\s]*+\Z",
    re.IGNORECASE,
)


def split_insert(statement: str) -> tuple[str, str, str] | None:
    """The SQL before an INSERT's row, the row with its placeholders, and the SQL after it."""
    found = _INSERT.match(statement)
    return (found[1] % (), found[2], found[3] % ()) if found else None


def open_on(connection: Any, kind: type | None) -> Any:
    """A cursor of any of the driver's classes, which tells its connection about each statement."""
    cursor = _observed(kind or connection.cursorclass)(connection)
    cursor.max_stmt_length = packets.longest_insert(connection)
    return cursor


@cache
def _observed(base: Any) -> type:
    class ObservedCursor(base):  # type: ignore[misc]
        def execute(self, query: Any, args: Any = None) -> Any:
            connection = self._get_db()
            # The driver would throw away the rest of a result that is being streamed, or fail.
            connection.streams.set_aside()
            if isinstance(query, str):  # `executemany` passes the rows of an INSERT on as bytes.
                connection.note(query, args)
            try:
                return super().execute(query, args)
            except connection.OperationalError as error:
                connection.note_failure(error)
                raise

        def executemany(self, query: Any, args: Any) -> Any:
            if not isinstance(query, str):
                return super().executemany(query, args)
            connection = self._get_db()
            connection.note(query)
            if not (rows := list(args or ())):
                return None
            if parts := split_insert(query):
                return self._do_execute_many(*parts, rows, self.max_stmt_length, connection.encoding)
            self.rowcount = sum(self.execute(query, each) for each in rows)
            return self.rowcount

    return ObservedCursor
