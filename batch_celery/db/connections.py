"""Database URLs, and SQLAlchemy engines that are set up the same way for every database.

Drivers run in autocommit, and a transaction starts with an explicit BEGIN. A single statement then costs one round
trip. It also holds no lock once it has run, even if its process freezes right afterwards.
"""

import os
import time
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, InvalidatePoolError
from sqlalchemy.pool import ConnectionPoolEntry

from batch_celery.db import forking, rejections
from batch_celery.db.dialects import BY_ALIAS, BY_NAME, dialect_named, dialect_of
from batch_celery.db.drivers import setting_log
from batch_celery.db.drivers.base import Driver
from batch_celery.db.drivers.remote import RemoteDriver, Server
from batch_celery.db.drivers.silence import Bounds
from batch_celery.db.faults import is_read_only
from batch_celery.errors import ConfigurationError
from batch_celery.model.text import redact

owner: ContextVar[str | None] = ContextVar("batch_owner", default=None)
"""The id of the node that this thread works for. Its connections are tagged with it, so that they can be evicted."""

interruptions: set[type[BaseException]] = set()
"""Exceptions that a signal handler may raise at any line, such as Celery's soft time limit.

One may cut a statement short, so its connection is dropped. SQLAlchemy does that by itself only for exceptions that are
not an Exception.
"""

PING_AFTER = 5.0
"""For how many seconds an idle connection is trusted to be alive."""


def parse_url(value: str | sa.URL, setting: str) -> sa.URL:
    """Check a database URL, and return it with its driver named and any file path made absolute."""
    examples = "sqlite:///batch.sqlite3, postgresql://user:password@host/name or mysql://..."
    try:
        url = sa.make_url(value)
    except (ArgumentError, ValueError):
        # The value is not shown: there is no telling where a password is in something that is not a URL.
        raise ConfigurationError(f"{setting} is not a database URL. Write it like {examples}") from None
    if "@" in (url.host or ""):
        raise ConfigurationError(f"The password in {setting} contains '@'. Write that character as %40.")
    backend = url.get_backend_name()
    if backend in BY_ALIAS:
        backend = BY_ALIAS[backend].names[0]
    dialect = BY_NAME.get(backend)
    if dialect is None or (driver := dialect.driver_for(url)) is None:
        raise ConfigurationError(f"{setting} starts with {url.drivername}://, which is not supported. Use {examples}")
    return dialect.normalize_url(url.set(drivername=f"{backend}+{driver.name}"), setting)


def without_driver(url: sa.URL) -> sa.URL:
    """What to compare checked URLs by. Two that differ only in their scheme lead to the same database."""
    dialect = dialect_named(url.get_backend_name())
    return dialect.normalize_url(url.set(drivername=dialect.names[0]), "The URL")


def describe(url: sa.URL) -> str:
    return redact(url.render_as_string(hide_password=True))


def load_driver(url: sa.URL) -> type[Driver]:
    """Our connection class for a URL that `parse_url` has checked."""
    dialect = dialect_named(url.get_backend_name())
    module = dialect.driver_for(url)
    assert module is not None
    if module.is_installed():
        return module.load()
    if other := next((each for each in dialect.drivers if each.is_installed()), None):
        raise ConfigurationError(
            f"{describe(url)} asks for the {module.package} driver, which cannot be imported. "
            f"{other.package} is installed. To use it, start the URL with {url.get_backend_name()}://."
        )
    packages = " or ".join(each.package for each in dialect.drivers)
    raise ConfigurationError(
        f"{describe(without_driver(url))} needs a {dialect.title} driver, and none can be imported. "
        f"Install {packages}, or batch-celery[{dialect.extra}]."
    )


def create_engine(url: sa.URL, driver: type[Driver]) -> sa.Engine:
    arguments = {name: value for name, value in driver.default_arguments().items() if name not in url.query}
    # The pool resets nothing: `Database.connect` has already rolled back, and on MySQL a reset costs a round trip.
    pool = {"max_overflow": -1, "pool_use_lifo": True, "pool_reset_on_return": None}
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", connect_args=arguments, **pool)
    sa.event.listen(engine, "checkin", _check_in)
    sa.event.listen(engine, "handle_error", setting_log.forget_failed)
    rejections.watch(engine)
    driver.prepare_engine(engine)
    forking.watch(engine, is_embedded=not dialect_of(engine).has_server)
    return engine


def attach_server(
    engine: sa.Engine, driver: type[RemoteDriver], bounds: Bounds, claim: ContextVar[str | None]
) -> Server:
    """Give a SQLAlchemy engine connections whose waits are bounded.

    Each is tagged with its node, and with the value of `claim` or else with this process's id.
    """
    url = engine.url
    in_query = (url.query.get(name) for name in ("host", "port", "unix_socket"))
    server = Server(describe(url), (dialect_of(engine).title, url.host, url.port, *in_query), bounds, driver)

    def connect(
        dialect: sa.Dialect, record: ConnectionPoolEntry, positional: list[Any], arguments: dict[str, Any]
    ) -> RemoteDriver:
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
    sa.event.listen(engine, "invalidate", lambda raw, *_: server.add_orphan(raw.session))
    sa.event.listen(engine, "handle_error", _drop_if_unusable)
    return server


def driver_of(connection: sa.Connection) -> Any:
    """The driver's connection. If the engine is ours, it is one of the classes in `drivers`."""
    return connection.connection.dbapi_connection


def in_transaction(connection: sa.Connection) -> bool:
    """Whether the server has a transaction open, whatever SQLAlchemy believes."""
    return bool(driver_of(connection).has_transaction())


def process_of(node_id: str) -> str:
    """The part of a node's id that stays the same when the node joins again under a new id.

    Sessions are tagged with this part, because steps that began under the old id may still be running and holding
    locks.
    """
    return node_id[:24]


def tag(node_id: str | None, holder: int | str | None = None) -> str:
    """The text that marks a node's sessions or, with `holder`, those of one of its processes or claims."""
    node = f"batch_celery:{process_of(node_id)}:" if node_id else "batch_celery/"
    return node if holder is None else f"{node}{holder}:"


def _drop_if_unusable(context: sa.engine.ExceptionContext) -> None:
    error, connection = context.original_exception, context.connection
    # The statement's result may be unread. PyMySQL would hand it to the next statement, even to a fence check.
    if type(error) in interruptions:
        context.is_disconnect, context.invalidate_pool_on_disconnect = True, False
    # The server may be a demoted primary. Only a new connection reaches the new primary.
    elif is_read_only(error) and connection is not None and not connection.invalidated:
        driver = driver_of(connection)
        if not driver.asked_read_only:
            context.is_disconnect, driver.server.read_only_at = True, time.monotonic()


def _check_out(raw: RemoteDriver, holder: int | str) -> None:
    tags = (tag(owner.get()), tag(owner.get(), holder))
    try:
        # A connection that has been idle is tagged again, which also shows whether it is alive.
        if raw.tags != tags or time.monotonic() - raw.idle_since >= PING_AFTER:
            raw.tag(*tags)
            raw.tags = tags
        raw.server.end_orphans(raw.end_session)
    except raw.failure as error:
        # Drop the whole pool. Its other connections are probably dead too, and each would cost another wait.
        raise InvalidatePoolError(str(error)) from error


def _check_in(raw: Driver | None, record: ConnectionPoolEntry) -> None:
    if raw is not None:
        raw.idle_since = time.monotonic()
        if not raw.take_back():
            record.close()
