"""Engines, set up the same way for every database.

Drivers run in autocommit, and transactions start with an explicit BEGIN. A lone statement then costs one round trip,
and a frozen process cannot be caught holding its locks.
"""

import os
import sqlite3
import time
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DisconnectionError

from batch_celery.errors import ConfigurationError
from batch_celery.model.text import redact
from batch_celery.repository import forking, rejections
from batch_celery.repository.faults import is_contention

owner: ContextVar[str | None] = ContextVar("batch_owner", default=None)
"""The node that this thread works for. Its connections carry the id, so that they can be ended if it is removed."""

interruptions: set[type[BaseException]] = set()
"""The errors that a signal handler may raise at any line. SQLAlchemy knows only of those that are not an Exception."""

_DRIVERS = {
    "sqlite": ("pysqlite", None),
    "postgresql": ("psycopg", "postgres"),
    "mysql": ("pymysql", "mysql"),
    "mariadb": ("pymysql", "mysql"),
}
_SQLITE_WAIT = 2.0
_PING_AFTER = 5.0
# A peer that vanishes without a word must not hang a thread for the kernel's quarter of an hour.
_POSTGRESQL_ARGS = {"connect_timeout": 10, "keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}


def parse_url(value: str | sa.URL, setting: str) -> sa.URL:
    """Check a database URL, naming its driver and making a SQLite path absolute."""
    examples = "sqlite:///batch.sqlite3, postgresql+psycopg://user:password@host/name or mysql+pymysql://..."
    try:
        url = sa.make_url(value)
    except (ArgumentError, ValueError):
        # The value is not shown: there is no telling where a password is in something that is not a URL.
        raise ConfigurationError(f"{setting} is not a database URL. Write it like {examples}") from None
    if "@" in (url.host or ""):
        raise ConfigurationError(f"The password in {setting} contains '@'. Write that character as %40.")
    backend, _, driver = url.drivername.partition("+")
    if backend not in _DRIVERS or driver not in ("", _DRIVERS[backend][0]):
        raise ConfigurationError(f"{setting} starts with {url.drivername}://, which is not supported. Use {examples}")
    url = url.set(drivername=f"{backend}+{_DRIVERS[backend][0]}")
    if backend != "sqlite":
        return url
    if not url.database or url.database == ":memory:" or url.database.startswith("file:"):
        raise ConfigurationError(f"{setting} must name a SQLite file that processes can share: sqlite:///batch.sqlite3")
    return url.set(drivername=backend, database=os.path.realpath(url.database))


def describe(url: sa.URL) -> str:
    return redact(url.render_as_string(hide_password=True))


def create_engine(url: sa.URL) -> sa.Engine:
    backend = url.get_backend_name()
    defaults: dict[str, Any] = {"sqlite": {"timeout": _SQLITE_WAIT}, "postgresql": _POSTGRESQL_ARGS}.get(
        backend, {"charset": "utf8mb4"}
    )  # type: ignore[assignment]
    arguments = {name: value for name, value in defaults.items() if name not in url.query}
    try:
        # No reset: `Database.connect` has already rolled back, and on MySQL that would be a second round trip.
        pool = {"max_overflow": -1, "pool_use_lifo": True, "pool_reset_on_return": None}
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", connect_args=arguments, **pool)
    except ImportError as error:
        raise ConfigurationError(
            f"{describe(url)} needs the {error.name or _DRIVERS[backend][0]} driver. "
            f"Install batch-celery with its [{_DRIVERS[backend][1]}] extra."
        ) from None
    set_up = {"sqlite": _set_up_sqlite, "postgresql": _set_up_postgresql}.get(backend, _set_up_mysql)
    sa.event.listen(engine, "connect", set_up)
    if backend != "sqlite":
        sa.event.listen(engine, "checkout", lambda raw, record, _: _check_out(backend, raw, record.info))
        sa.event.listen(engine, "checkin", lambda _, record: record.info.update(idle_since=time.monotonic()))
        sa.event.listen(engine, "handle_error", _drop_if_interrupted)
    rejections.watch(engine)
    forking.watch(engine)
    return engine


def in_transaction(connection: sa.Connection) -> bool:
    """Whether the server has a transaction open, whatever SQLAlchemy believes."""
    raw: Any = connection.connection.dbapi_connection
    if connection.dialect.name == "sqlite":
        return bool(raw.in_transaction)
    if connection.dialect.name == "postgresql":
        return bool(raw.pgconn.transaction_status)
    return bool(raw.server_status & 1)


def evict(connection: sa.Connection, node_id: str) -> None:
    """End the connections of a removed node, since a frozen process would keep its locks for ever."""
    if connection.dialect.name == "postgresql":
        query = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE application_name = :tag AND xact_start IS NOT NULL AND pid <> pg_backend_pid()"""
        connection.execute(sa.text(query), {"tag": _tag(node_id)})
    elif connection.dialect.name != "sqlite":
        query = """SELECT id FROM information_schema.processlist
            WHERE IS_USED_LOCK(CONCAT(:tag, id)) = id AND id <> CONNECTION_ID()"""
        for session in connection.scalars(sa.text(query), {"tag": _tag(node_id)}).all():
            try:
                connection.exec_driver_sql(f"KILL {int(session)}")
            except sa.exc.OperationalError as error:
                if error.orig is None or error.orig.args[0] != 1094:  # It has just gone by itself.
                    raise


def process_of(node_id: str) -> str:
    """The part of its id that a node keeps when it joins again. Its old steps may still be running, and take locks."""
    return node_id[:24]


def _tag(node_id: str | None) -> str:
    return f"batch_celery:{process_of(node_id)}:" if node_id else "batch_celery"


def _set_up_sqlite(raw: sqlite3.Connection, _: Any) -> None:
    raw.execute("PRAGMA foreign_keys = ON").close()
    deadline = time.monotonic() + 3 * _SQLITE_WAIT
    while True:
        try:
            raw.execute("PRAGMA journal_mode = WAL").close()
            return
        except sqlite3.OperationalError as error:
            # Processes that race to switch a new file to WAL are turned away at once, despite the time-out.
            if not is_contention(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def _set_up_postgresql(raw: Any, record: Any) -> None:
    # A pooler hands its clients a made-up process id. Behind one, nothing may outlive a transaction.
    record.info["pooled"] = raw.execute("SELECT pg_backend_pid()").fetchone()[0] != raw.info.backend_pid
    if record.info["pooled"]:
        raw.prepare_threshold = None


def _set_up_mysql(raw: Any, _: Any) -> None:
    with raw.cursor() as cursor:
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        # The default of 50 s could run out before a frozen owner is evicted.
        cursor.execute("SET SESSION innodb_lock_wait_timeout = 3600")
        # A session that is not strict clips the values that do not fit, and only warns.
        cursor.execute("SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')")


def _drop_if_interrupted(context: sa.engine.ExceptionContext) -> None:
    # The statement's answer may be unread, and PyMySQL would give it to the next one, fence checks included.
    if type(context.original_exception) in interruptions:
        context.is_disconnect, context.invalidate_pool_on_disconnect = True, False


def _check_out(backend: str, raw: Any, info: dict[str, Any]) -> None:
    tag = _tag(owner.get())
    if info.get("tag") == tag and time.monotonic() - info.get("idle_since", 0) < _PING_AFTER:
        return
    # Tagging again doubles as the ping of a connection that has been idle.
    try:
        with raw.cursor() as cursor:
            if backend == "postgresql":
                cursor.execute("SELECT set_config('application_name', %s, false)", [tag])
            else:
                cursor.execute(
                    "SELECT RELEASE_LOCK(CONCAT(%s, CONNECTION_ID())), GET_LOCK(CONCAT(%s, CONNECTION_ID()), 0)",
                    [info.get("tag", tag), tag],
                )
    except raw.Error as error:
        raise DisconnectionError(str(error)) from error
    info["tag"] = tag
