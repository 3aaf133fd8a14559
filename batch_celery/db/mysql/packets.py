"""Keeps statements within MySQL's `max_allowed_packet`.

The server answers a larger one by closing the connection. That looks like an outage, so the step would be taken over
and would send the same row again.
"""

from typing import Any

import sqlalchemy as sa

HIGHEST_LIMIT = 1 << 30
_PACKET_TOO_LARGE = 1153
_HEADER = 2  # One byte for the command, and one because a packet must be smaller than the limit.
_MOST_BYTES_PER_CHARACTER = 4
_LONGEST_INSERT = 1_024_000


def check_size(raw: Any, statement: str | bytes) -> None:
    """Raise the driver's DataError if the statement is too large to send."""
    most = raw.max_packet - _HEADER
    if len(statement) * _MOST_BYTES_PER_CHARACTER > most:
        size = len(statement.encode(raw.encoding, "surrogateescape") if isinstance(statement, str) else statement)
        if size > most:
            raise raw.DataError(
                _PACKET_TOO_LARGE,
                f"The statement has {size:,} bytes, and the server's max_allowed_packet is {raw.max_packet:,}. "
                "Raise that setting, or write less at a time",
            )


def longest_insert(raw: Any) -> int:
    """The bytes after which further rows go into another statement."""
    return min(_LONGEST_INSERT, int(getattr(raw, "max_packet", HIGHEST_LIMIT)) - _HEADER)


def fit_inserts(connection: sa.Connection, row_bytes: int) -> None:
    """SQLAlchemy puts 1,000 rows into an INSERT that returns their ids. Take fewer if they are large."""
    rows = longest_insert(connection.connection.dbapi_connection) // (row_bytes * _MOST_BYTES_PER_CHARACTER)
    connection.execution_options(insertmanyvalues_page_size=max(1, min(rows, 1000)))
