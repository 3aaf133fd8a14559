"""Asking a server why work is held up. Each dialect that has a server has a subclass of `Diagnostics`."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.drivers.remote import RemoteDriver


class LockHolder(NamedTuple):
    session: int | None
    """The server's id for the session. A prepared transaction has none."""
    user: str | None
    application: str | None


class Writability(NamedTuple):
    is_read_only: bool = False
    for_this_login: bool = False
    """It may be read-only for this login alone."""


class Diagnostics:
    """A method that looks for a lock returns None if it finds none, and an empty list if the holder is unknown."""

    def awaited_lock(self, connection: sa.Connection, tag: str) -> list[LockHolder] | None:
        """Who holds the lock that a session with this tag is waiting for."""
        return None

    def table_lock(self, driver: RemoteDriver, tables: Sequence[str], *, writing: bool) -> list[LockHolder] | None:
        """Who has locked any of the tables against reads or, with `writing`, against writes."""
        return None

    def writability(self, driver: RemoteDriver) -> Writability:
        """Whether this new connection can write."""
        return Writability()


def holders_from(connection: sa.Connection, query: sa.TextClause, tag: str) -> list[LockHolder] | None:
    """Run a query for lock holders. None if there are none, or if this user may not ask."""
    try:
        return [LockHolder(*row) for row in connection.execute(query, {"tag": tag})] or None
    except DBAPIError:
        if connection.invalidated:
            raise
        return None
