"""Engines, set up the same way for every database.

Drivers run in autocommit, and transactions start with an explicit BEGIN. A lone statement then costs one round trip,
and a frozen process cannot be caught holding its locks.
"""

import importlib
import os
import time
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, InvalidatePoolError

from batch_celery.db import forking, rejections
from batch_celery.db.drivers import recording, sqlite
from batch_celery.db.drivers.remote import RemoteDriver, Server
from batch_celery.db.drivers.silence import Bounds
from batch_celery.db.faults import is_read_only
from batch_celery.errors import ConfigurationError
from batch_celery.model.text import redact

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
PING_AFTER = 5.0
"""For how many seconds an idle connection is trusted to be alive."""

_POSTGRESQL_ARGS = {"keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}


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
    defaults: dict[str, dict[str, Any]] = {
        "sqlite": {"timeout": sqlite.WAIT, "factory": sqlite.Connection},
        "postgresql": _POSTGRESQL_ARGS,
    }
    wanted = defaults.get(backend, {"charset": "utf8mb4"})
    arguments = {name: value for name, value in wanted.items() if name not in url.query}
    try:
        # No reset: `Database.connect` has already rolled back, and on MySQL that would be a second round trip.
        pool = {"max_overflow": -1, "pool_use_lifo": True, "pool_reset_on_return": None}
        engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", connect_args=arguments, **pool)
    except ImportError as error:
        raise ConfigurationError(
            f"{describe(url)} needs the {error.name or _DRIVERS[backend][0]} driver. "
            f"Install batch-celery with its [{_DRIVERS[backend][1]}] extra."
        ) from None
    if backend == "sqlite":
        sa.event.listen(engine, "connect", lambda raw, _: raw.set_up())
    sa.event.listen(engine, "checkin", _check_in)
    sa.event.listen(engine, "handle_error", recording.forget_failed)
    rejections.watch(engine)
    forking.watch(engine)
    return engine


def attach_server(engine: sa.Engine, bounds: Bounds, claim: ContextVar[str | None]) -> Server:
    """Give an engine connections whose waits are bounded. They are tagged with `claim`, or else with this process."""
    module = "postgresql" if engine.dialect.name == "postgresql" else "mysql"
    driver = importlib.import_module(f"batch_celery.db.drivers.{module}").Connection
    url = engine.url
    address = (module, url.host, url.port, *(url.query.get(name) for name in ("host", "port", "unix_socket")))
    server = Server(describe(url), address, bounds, driver)

    def connect(dialect: Any, record: Any, positional: Any, arguments: dict[str, Any]) -> RemoteDriver:
        server.arguments = arguments
        raw = server.connect()
        try:
            raw.set_up()
        except BaseException:
            raw.close()
            raise
        return raw

    sa.event.listen(engine, "do_connect", connect)
    sa.event.listen(engine, "checkout", lambda raw, *_: _check_out(raw, claim.get() or os.getpid()))
    sa.event.listen(engine, "invalidate", lambda raw, *_: server.disown(raw.session))
    sa.event.listen(engine, "handle_error", _drop_if_unusable)
    return server


def driver_of(connection: sa.Connection) -> Any:
    """The driver's connection. If the engine is ours, it is one of the classes in `drivers`."""
    return connection.connection.dbapi_connection


def in_transaction(connection: sa.Connection) -> bool:
    """Whether the server has a transaction open, whatever SQLAlchemy believes."""
    return bool(driver_of(connection).has_transaction())


def process_of(node_id: str) -> str:
    """The part of its id that a node keeps when it joins again. Its old steps may still be running, and take locks."""
    return node_id[:24]


def tag(node_id: str | None, holder: int | str | None = None) -> str:
    """What marks the sessions of a node, or those of one of its processes or claims."""
    node = f"batch_celery:{process_of(node_id)}:" if node_id else "batch_celery/"
    return node if holder is None else f"{node}{holder}:"


def _drop_if_unusable(context: sa.engine.ExceptionContext) -> None:
    error, connection = context.original_exception, context.connection
    # The statement's answer may be unread, and PyMySQL would give it to the next one, fence checks included.
    if type(error) in interruptions:
        context.is_disconnect, context.invalidate_pool_on_disconnect = True, False
    # After a switchover only new connections reach the new primary.
    elif is_read_only(error) and connection is not None and not connection.invalidated:
        driver = driver_of(connection)
        if not driver.asked_read_only:
            context.is_disconnect, driver.server.read_only_at = True, time.monotonic()


def _check_out(raw: RemoteDriver, holder: int | str) -> None:
    tags = (tag(owner.get()), tag(owner.get(), holder))
    try:
        # Tagging again doubles as the ping of a connection that has been idle.
        if raw.tags != tags or time.monotonic() - raw.idle_since >= PING_AFTER:
            raw.tag(*tags)
            raw.tags = tags
        raw.server.end_orphans(raw.end_session)
    except raw.failure as error:
        # The pool's other connections took the same route, and each would cost another wait.
        raise InvalidatePoolError(str(error)) from error


def _check_in(raw: Any, record: Any) -> None:
    if raw is not None:
        raw.idle_since = time.monotonic()
        if not raw.take_back():
            record.close()
