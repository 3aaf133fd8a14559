"""Keeps statements within MySQL's `max_allowed_packet`.

The server answers a larger one by closing the connection. That looks like an outage, so the step would be taken over
and would send the same row again.
"""

from functools import cache
from typing import Any

import sqlalchemy as sa

_PACKET_TOO_LARGE = 1153
_HEADER = 2  # One byte for the command, and one because a packet must be smaller than the limit.
_MOST_BYTES_PER_CHARACTER = 4


def limit_statements(raw: Any) -> None:
    """Make a PyMySQL connection raise DataError instead of sending a statement that is too large."""
    with raw.cursor() as cursor:
        cursor.execute("SELECT @@max_allowed_packet")
        raw.cursorclass = _limited(raw.cursorclass, cursor.fetchone()[0])


def fit_inserts(connection: sa.Connection, row_bytes: int) -> None:
    """SQLAlchemy puts 1,000 rows into an INSERT that returns their ids. Take fewer if they are large."""
    raw: Any = connection.connection.dbapi_connection
    rows = raw.cursorclass.max_stmt_length // (row_bytes * _MOST_BYTES_PER_CHARACTER)
    connection.execution_options(insertmanyvalues_page_size=max(1, min(rows, 1000)))


@cache
def _limited(base: Any, limit: int) -> type:
    most = limit - _HEADER

    class LimitedCursor(base):  # type: ignore[misc]
        max_stmt_length = min(base.max_stmt_length, most)  # Where executemany starts another statement.

        def execute(self, query: Any, args: Any = None) -> Any:
            query = self.mogrify(query, args)
            if len(query) * _MOST_BYTES_PER_CHARACTER > most:
                size = len(query.encode(self.connection.encoding) if isinstance(query, str) else query)
                if size > most:
                    raise self.connection.DataError(
                        _PACKET_TOO_LARGE,
                        f"The statement has {size:,} bytes, and the server's max_allowed_packet is {limit:,}. "
                        "Raise that setting, or write less at a time",
                    )
            return super().execute(query)

    return LimitedCursor
