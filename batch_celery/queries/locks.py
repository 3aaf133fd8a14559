"""Asking the server whose lock a node is waiting for."""

from collections.abc import Sequence
from contextlib import closing, suppress

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from batch_celery.cluster import eviction
from batch_celery.db import connections
from batch_celery.db.database import Database, SelfDeadlock
from batch_celery.db.diagnostics import LockHolder
from batch_celery.db.dialects import dialect_named
from batch_celery.db.drivers.silence import time_left
from batch_celery.db.faults import Busy
from batch_celery.engine.repository import Repository
from batch_celery.errors import BatchError

_MOST_HOLDERS = 3
_SETTING = "database="


def awaited_by(database: Database, node_id: str, holder: int | str | None = None) -> str | None:
    """Describes the lock that a node, or one of its processes or claims, is waiting for.

    None if it waits for none, or if the server does not tell.
    """
    if not database.dialect.has_server:
        return None
    with database.connect() as connection:
        holders = database.dialect.diagnostics.awaited_lock(connection, connections.tag(node_id, holder))
    if holders is None:
        return None
    return f"a database lock that is held by {name_holders(holders)}" if holders else "a database lock"


def awaited_in_own_database(repository: Repository, url: str | sa.URL, unit: sa.Row[int, int, str]) -> str | None:
    """`awaited_by` for a running unit in its step database. None if this process has no access to that database."""
    with suppress(BatchError, ImportError, SQLAlchemyError):
        parsed = connections.parse_url(repository.framework.database_url(url), _SETTING)
        is_another = connections.without_driver(parsed) != connections.without_driver(repository.main.url)
        if is_another and dialect_named(parsed.get_backend_name()).has_server:
            with closing(Database(parsed, _SETTING, repository.settings)) as database:
                return awaited_by(database, unit.node_id, eviction.claim_tag(unit.id, unit.attempt))
    return None


def is_write_locked(database: Database) -> bool:
    """Whether SQLite's one write lock stays taken for a second or two. False if there is no time to find out."""
    if not database.dialect.has_one_writer or time_left() < database.dialect.write_lock_wait:
        return False
    try:
        with database.transaction(wait=False):
            return False
    except (Busy, SelfDeadlock):
        return True


def name_holders(holders: Sequence[LockHolder]) -> str:
    return " and ".join(_holder(*holder) for holder in holders[:_MOST_HOLDERS])


def _holder(session: int | None, login: str | None, program: str | None) -> str:
    if not session:
        return "a prepared transaction"
    known = [f"{what} {value!r}" for what, value in (("user", login), ("application", program)) if value]
    return f"session {session}" + (f" ({', '.join(known)})" if known else "")
