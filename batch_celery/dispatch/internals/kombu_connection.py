"""Connections to the broker."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, cast

import amqp.spec
import kombu.connection
import kombu.messaging
from celery import Celery

Connection: TypeAlias = kombu.connection.Connection
Producer: TypeAlias = kombu.messaging.Producer

REDIS, AMQP = "redis", "amqp"


def driver(connection: Connection) -> str:
    """The kind of broker, such as REDIS or AMQP. This does not connect."""
    return str(connection.get_transport_cls().driver_type)


def has_scheme(connection: Connection, scheme: str) -> bool:
    return bool(connection.transport_cls == scheme)


def transport_options(connection: Connection) -> dict[str, Any]:
    """The connection's own dict. Changes to it count until the connection is opened."""
    return cast(dict[str, Any], connection.transport_options)  # Kombu's constructor replaces None with a dict.


def on_new_connection(app: Celery, adjust: Callable[[Connection], None]) -> None:
    """Call `adjust` with each connection that the app makes to its broker, before it is opened."""
    connect = app._connection

    def connect_and_adjust(*args: Any, **options: Any) -> Connection:
        connection: Connection = connect(*args, **options)
        adjust(connection)
        return connection

    app._connection = connect_and_adjust


def ping(connection: Connection, seconds: float) -> None:
    """Make a round trip. A write alone proves nothing: it succeeds on a silent connection until the buffer is full."""
    if driver(connection) == REDIS:
        _ping_redis(connection)
    elif driver(connection) == AMQP:
        _ping_amqp(connection, seconds)


def on_throttling(connection: Connection, began: Callable[[str], None], ended: Callable[[], None]) -> None:
    """Hear when RabbitMQ stops reading from this connection, and when it reads again."""
    # Kombu also takes these as transport options, but `inspect stats` would then fail to send the options as JSON.
    connection.connection.on_blocked, connection.connection.on_unblocked = began, ended


def discard(connection: Connection) -> None:
    """Free a connection without waiting for the broker, as `close` would."""
    connection.collect()


def send_task_events(
    app: Celery, producer: Producer, hostname: str, events: Iterable[tuple[str, dict[str, Any]]]
) -> None:
    """Send several events in one message. Each is a type and its fields."""
    dispatcher = app.events.Dispatcher(
        channel=producer.channel, hostname=hostname, buffer_group=["task"], buffer_while_offline=False
    )
    for kind, fields in events:
        dispatcher.send(kind, **fields)
    dispatcher.flush()


def _ping_redis(connection: Any) -> None:
    with connection.default_channel.conn_or_acquire() as client:
        client.ping()


def _ping_amqp(connection: Any, seconds: float) -> None:
    # This bounds later waits too, since gevent ignores the transport's read_timeout and write_timeout.
    connection.connection.sock.settimeout(seconds)
    # AMQP has no ping. Turning on a flow that is already on changes nothing, and no other code waits for its answer.
    channel = connection.default_channel
    channel.send_method(amqp.spec.Channel.Flow, "b", (True,))
    channel.wait(amqp.spec.Channel.FlowOk)
