"""Limits how long a worker waits for its broker, and finds out whether the broker still answers."""

import logging
import os
import threading
import time
from collections.abc import Callable

from batch_celery.dispatch.broker_timeouts import timeout_options
from batch_celery.dispatch.internals import celery_worker, kombu_connection
from batch_celery.dispatch.internals.celery_worker import Worker
from batch_celery.dispatch.internals.kombu_connection import AMQP, Connection, driver, ping
from batch_celery.model.results import describe
from batch_celery.model.settings import Settings

log = logging.getLogger("batch_celery")


class BrokerWatch:
    """Celery's consumer starts no task while it waits for its broker, so a node must know when that is so.

    Create this in the consumer's thread.
    """

    def __init__(self, worker: Worker, settings: Settings) -> None:
        self.worker, self.limit, self.interval = worker, settings.unreachable_after, settings.heartbeat_interval
        self.answered_at = self._asked_at = time.monotonic()
        self._pinged_at = float("-inf")
        self._is_throttled = False
        self._start_control: Callable[[], None] | None = None
        self._consumer = (os.getpid(), threading.get_ident())
        kombu_connection.on_new_connection(worker.app, self._add_timeouts)

    @property
    def answers(self) -> bool:
        """Whether the broker has answered the consumer recently. Time spent waiting for the pool does not count."""
        if celery_worker.pool_blocks_consumer(self.worker):
            self.answered_at = time.monotonic()
        return time.monotonic() - self.answered_at <= self.limit

    def on_ready(self) -> None:
        self.answered_at = time.monotonic()
        celery_worker.around_control_start(self.worker, self._try_control)

    def request_ping(self) -> None:
        """Have the consumer ping the broker. Any thread may call this, and it does not wait."""
        # The heartbeat calls this, and a slow database can delay it. That delay is not the broker's silence.
        moment = time.monotonic()
        if (overdue := moment - self._asked_at - self.interval) > 0:
            self.answered_at = min(moment, self.answered_at + overdue)
        self._asked_at = moment
        celery_worker.in_consumer(self.worker, self._ping)

    def _add_timeouts(self, connection: Connection) -> None:
        """Give the consumer's connections time-outs. The app's own options win. Tasks' connections get none."""
        if (os.getpid(), threading.get_ident()) == self._consumer:
            ours = timeout_options(connection, self.limit)
            if driver(connection) == AMQP:
                # Celery drops this time-out on gevent.
                connection.connect_timeout = connection.connect_timeout or self.limit  # type: ignore[assignment]
            connection.transport_options = ours | kombu_connection.transport_options(connection)

    def _try_control(self, start: Callable[[], None]) -> None:
        """Start remote control, or else try again after the next ping.

        RabbitMQ keeps the control queue locked for a silent connection until that times out. Celery would exit then.
        """
        try:
            start()
        except celery_worker.ControlQueueLocked:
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
        tasks, events = celery_worker.consumer_connections(self.worker)
        # Calls of this method pile up while the consumer is busy. One ping is enough for all of them.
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
            # Redis's client replaces a connection that has timed out. On AMQP, Celery reconnects only after an error.
            if driver(tasks) == AMQP:
                self._is_throttled = False
                celery_worker.break_amqp_connections(self.worker)
        finally:
            self._pinged_at = time.monotonic()

    def _ping_events(self, connection: Connection) -> None:
        """RabbitMQ stops reading from publishers when it is short of memory. That silence is not a lost connection."""
        kombu_connection.on_throttling(connection, self._on_blocked, self._on_unblocked)
        try:
            if not self._is_throttled:
                ping(connection, self.limit)
        except TimeoutError:
            if not self._is_throttled:
                raise
