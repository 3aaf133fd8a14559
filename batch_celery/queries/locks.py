"""Asking the server whose lock a node is waiting for."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from batch_celery.cluster import eviction
from batch_celery.db import connections
from batch_celery.db.database import Database, SelfDeadlock
from batch_celery.db.drivers import sqlite
from batch_celery.db.drivers.silence import time_left
from batch_celery.db.faults import Busy
from batch_celery.engine.repository import Repository
from batch_celery.errors import BatchError

# A prepared transaction holds locks without a session, and has the process id 0.
_POSTGRESQL = sa.text("""
    SELECT DISTINCT blocker.pid AS session, holder.usename AS login, holder.application_name AS program
    FROM pg_stat_activity waiter
    CROSS JOIN LATERAL unnest(pg_blocking_pids(waiter.pid)) blocker(pid)
    LEFT JOIN pg_stat_activity holder ON holder.pid = blocker.pid
    WHERE starts_with(replace(waiter.application_name, ' ', ''), :tag) AND waiter.wait_event_type = 'Lock'
    ORDER BY 1""")
_MARIADB_ROWS = sa.text("""
    SELECT DISTINCT holder.trx_mysql_thread_id AS session, process.user AS login, NULL AS program
    FROM information_schema.innodb_lock_waits waits
    JOIN information_schema.innodb_trx waiter ON waiter.trx_id = waits.requesting_trx_id
    JOIN information_schema.innodb_trx holder ON holder.trx_id = waits.blocking_trx_id
    LEFT JOIN information_schema.processlist process ON process.id = holder.trx_mysql_thread_id
    WHERE IS_USED_LOCK(CONCAT(:tag, waiter.trx_mysql_thread_id)) = waiter.trx_mysql_thread_id
    ORDER BY 1""")
_MARIADB_TABLES = sa.text("""
    SELECT id FROM information_schema.processlist
    WHERE (state LIKE 'Waiting for%lock' OR state = 'User lock') AND IS_USED_LOCK(CONCAT(:tag, id)) = id""")
_MOST_HOLDERS = 3
_SETTING = "database="


def awaited_by(database: Database, node_id: str, holder: int | str | None = None) -> str | None:
    """The lock that a node, or a process or claim of it, waits for, in words. None also if the server won't say."""
    if database.is_sqlite:
        return None
    values = {"tag": connections.tag(node_id, holder)}
    with database.connect() as connection:
        if database.is_mysql and connection.execute(_MARIADB_TABLES, values).first():
            return "a database lock"
        try:
            holders = connection.execute(_MARIADB_ROWS if database.is_mysql else _POSTGRESQL, values).all()
        except DBAPIError:
            if connection.invalidated:
                raise
            return None  # MariaDB asks for the PROCESS privilege.
    if not holders:
        return None
    return f"a database lock that is held by {name_holders(holders)}"


def awaited_in_own_database(repository: Repository, url: str | sa.URL, unit: Any) -> str | None:
    """The same for a running unit with `database=`. Whoever asks may have no access to that database."""
    with suppress(BatchError, ImportError, SQLAlchemyError):
        parsed = connections.parse_url(url, _SETTING)
        if parsed != repository.main.url and parsed.get_backend_name() != "sqlite":
            with closing(Database(parsed, _SETTING, repository.settings)) as database:
                return awaited_by(database, unit.node_id, eviction.claim_tag(unit.id, unit.attempt))
    return None


def is_write_locked(database: Database) -> bool:
    """Whether SQLite's one write lock stays taken for a second or two. False if there is no time to find out."""
    if not database.is_sqlite or time_left() < sqlite.WAIT:
        return False
    try:
        with database.transaction(wait=False):
            return False
    except (Busy, SelfDeadlock):
        return True


def name_holders(holders: Sequence[Any]) -> str:
    """Each is a session's id, its user and its application."""
    return " and ".join(_holder(*holder) for holder in holders[:_MOST_HOLDERS])


def _holder(session: int | None, login: str | None, program: str | None) -> str:
    if not session:
        return "a prepared transaction"
    known = [f"{what} {value!r}" for what, value in (("user", login), ("application", program)) if value]
    return f"session {session}" + (f" ({', '.join(known)})" if known else "")
