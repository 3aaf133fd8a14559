"""What a driver provides if it can send several statements in one round trip; see `db.queued`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import sqlalchemy as sa


@dataclass(slots=True)
class Request:
    """A statement in a queue. It has its rows and its count once it `is_answered`."""

    is_answered: bool = False
    rows: Sequence[tuple[Any, ...]] = ()
    rowcount: int = -1


class StatementQueue(Protocol):
    """Statements that a connection has yet to send.

    They run in order, before any other use of the connection. A commit takes them along, and a rollback drops them.
    If one fails, those after it do not run, and whatever sent them raises its error.
    """

    dialect: sa.Dialect
    """Compiles statements for `add`, with positional parameters."""

    def add(self, statement: str, values: Sequence[object], if_no_row: Callable[[], Exception] | None) -> Request:
        """Outside a transaction, `flush` must follow at once.

        With `if_no_row`, the server must fail the statement if it returns no row, and that error is then raised.
        """

    def add_command(self, script: str) -> Request:
        """Add statements of our own that have no parameters and no quoted semicolons. Returns the first."""

    def flush(self) -> None:
        """Send them all, and wait for their answers."""
