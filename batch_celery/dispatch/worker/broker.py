"""Bounding a worker's waits on its broker, and finding out whether the broker still answers."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from amqp.exceptions import ResourceLocked

from batch_celery.dispatch import internals
from batch_celery.model.results import describe
from batch_celery.model.settings import Settings

log = logging.getLogger("batch_celery")

REDIS, AMQP = "redis", "amqp"
# A worker has about five connections to Redis, and finds them silent one after another.
_LONGEST_REDIS_WAIT = 5.0


def driver(connection: Any) -> str:
    return str(connection.get_transport_cls().driver_type)


def time_limits(connection: Any, seconds: float) -> dict[str, Any]:
    """The transport options that end a wait on a silent broker. Kombu has none by default."""
    if driver(connection) == REDIS:
        names = ("socket_timeout", "socket_connect_timeout", "health_check_interval")
        return dict.fromkeys(names, min(seconds, _LONGEST_REDIS_WAIT))
    return dict.fromkeys(("read_timeout", "write_timeout"), seconds) if driver(connection) == AMQP else {}


def ping(connection: Any, seconds: float) -> None:
    """Make a round trip. Writing alone succeeds on a silent connection, until its buffer is full."""
    if driver(connection) == REDIS:
        internals.ping_redis(connection)
    elif driver(connection) == AMQP:
        internals.ping_amqp(connection, seconds)


class BrokerWatch:
    """Celery's consumer starts no task while it waits for its broker. Make this in the consumer's thread."""

    def __init__(self, worker: Any, settings: Settings) -> None:
        self.worker, self.limit, self.interval = worker, settings.unreachable_after, settings.heartbeat_interval
        self.answered_at = self._asked_at = time.monotonic()
        self._pinged_at = float("-inf")
        self._is_throttled = False
        self._start_control: Callable[[], None] | None = None
        self._consumer = (os.getpid(), threading.get_ident())
        internals.on_new_connection(worker.app, self._bound)

    @property
    def answers(self) -> bool:
        """Whether the broker has answered the consumer recently. Time spent waiting for the pool does not count."""
        if internals.pool_blocks_consumer(self.worker):
            self.answered_at = time.monotonic()
        return time.monotonic() - self.answered_at <= self.limit

    def on_ready(self) -> None:
        self.answered_at = time.monotonic()
        internals.around_control_start(self.worker, self._try_control)

    def ask(self) -> None:
        """Have the consumer ping the broker. Any thread may call this, and it does not wait."""
        # The heartbeat asks, and the database can hold that up. A broker that was not asked was not silent.
        moment = time.monotonic()
        if (overdue := moment - self._asked_at - self.interval) > 0:
            self.answered_at = min(moment, self.answered_at + overdue)
        self._asked_at = moment
        internals.in_consumer(self.worker, self._ping)

    def _bound(self, connection: Any) -> None:
        """Options that the app sets are kept, and so are the connections of its tasks."""
        if (os.getpid(), threading.get_ident()) == self._consumer:
            ours = time_limits(connection, self.limit)
            if driver(connection) == AMQP:
                connection.connect_timeout = connection.connect_timeout or self.limit  # Celery drops it on gevent.
            connection.transport_options = ours | connection.transport_options

    def _try_control(self, start: Callable[[], None]) -> None:
        """RabbitMQ keeps the control queue for the silent connection until that times out. Celery would exit."""
        try:
            start()
        except ResourceLocked:
            if self._start_control is None:
                log.warning("This worker gets no remote control until the broker has dropped its old connection.")
            self._start_control = start
        else:
            self._start_control = None

    def _on_blocked(self, reason: str) -> None:
        self._is_throttled = True

    def _on_unblocked(self) -> None:
        self._is_throttled = False

    def _ping(self) -> None:
        tasks, events = internals.consumer_connections(self.worker)
        # Requests pile up while the consumer is held up.
        if tasks is None or time.monotonic() - self._pinged_at < self.interval / 2:
            return
        try:
            ping(tasks, self.limit)
            if events is not None and driver(events) == AMQP:
                self._ping_events(events)
            self.answered_at = time.monotonic()
            if self._start_control is not None:
                self._try_control(self._start_control)
        except Exception as error:
            log.warning("The broker did not answer (%s), so this worker replaces its connection.", describe(error))
            # Redis's client replaces a connection that has timed out. On AMQP, Celery must see it end.
            if driver(tasks) == AMQP:
                self._is_throttled = False
                internals.hang_up_amqp(self.worker)
        finally:
            self._pinged_at = time.monotonic()

    def _ping_events(self, connection: Any) -> None:
        """RabbitMQ stops reading from publishers when it is short of memory. Consumers must go on then."""
        # Not as transport options, since `inspect stats` sends those as JSON.
        connection.connection.on_blocked, connection.connection.on_unblocked = self._on_blocked, self._on_unblocked
        try:
            if not self._is_throttled:
                ping(connection, self.limit)
        except TimeoutError:
            if not self._is_throttled:
                raise
