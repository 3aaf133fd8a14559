"""Sends messages to the broker. A lost message only delays its unit, so no failure here is raised."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from celery import Celery

from batch_celery.dispatch import config, messages, routing
from batch_celery.dispatch.broker_timeouts import timeout_options
from batch_celery.dispatch.internals import celery_routes, kombu_connection
from batch_celery.dispatch.internals.kombu_connection import Producer
from batch_celery.engine.units import Offer
from batch_celery.model.caching import cached_property
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.results import describe

log = logging.getLogger("batch_celery")

_TIMEOUT = 2.0
_PING_INTERVAL = 1.0
_PAUSE_AFTER_FAILURE = 5.0
_LIMITS = ("time_limit", "soft_time_limit")


class Publisher:
    """Has a connection of its own, with time-outs, so that a dead or frozen broker holds up no step."""

    def __init__(self, app: Celery, jobs: Mapping[str, JobDefinition]) -> None:
        self.app, self.jobs = app, jobs
        self._pinged_at = 0.0
        self._pid = 0
        self._producer: Producer | None = None

    def publish(self, repository_id: str, offers: Sequence[Offer]) -> None:
        for offer in offers:
            self.send(partial(self._send_task, repository_id, offer))

    def send(self, send: Callable[[Producer], None]) -> None:
        """Call `send` with a connected producer. If the broker is down, the message is dropped without an error."""
        if self._pid != os.getpid():  # The first use, or the first after a fork.
            self._lock, self._resume_at = threading.Lock(), 0.0
            self._producer = None
            self._pid = os.getpid()
        with self._lock:
            while time.monotonic() >= self._resume_at:
                was_connected = self._producer is not None
                try:
                    self._producer = self._producer or self._connect()
                    if time.monotonic() - self._pinged_at > _PING_INTERVAL:
                        kombu_connection.ping(self._producer.connection, _TIMEOUT)
                        self._pinged_at = time.monotonic()
                    return send(self._producer)
                except Exception as error:
                    self.close()
                    # If an old connection failed, try again with a new one. The broker may have been restarted.
                    if not was_connected:
                        self._resume_at = time.monotonic() + _PAUSE_AFTER_FAILURE
                        log.warning(
                            "The broker took no message (%s). Connected workers will find the work in the database.",
                            describe(error),
                        )
        return None

    def close(self) -> None:
        if self._pid == os.getpid() and self._producer is not None:
            with suppress(Exception):
                kombu_connection.discard(self._producer.connection)
            self._producer = None

    @cached_property
    def _ranks_steps_last(self) -> bool:
        return routing.ranks_steps_last(self.app, self.jobs.values())

    def _send_task(self, repository_id: str, offer: Offer, producer: Producer) -> None:
        arguments = messages.pointer(repository_id, offer)
        route = routing.route_of(self.app, messages.BROKER_TASK, arguments)
        options = {name: value for name in _LIMITS if (value := getattr(offer, name))}
        if queue := offer.queue or routing.queue_of(self.app, route):
            # Send straight to the queue. An exchange from task_routes would override it, and may not be declared.
            options |= {"queue": queue, "exchange": "", "routing_key": queue}
        # If no step has a priority, messages get none, so steps rank the same as the app's own tasks.
        if offer.priority or self._ranks_steps_last:
            options["priority"] = routing.convert_priority(producer.connection, offer.priority)
        self.app.send_task(
            messages.BROKER_TASK,
            arguments,
            producer=producer,
            # The route is known already, and the app's own router might raise if it were asked again.
            router=celery_routes.fixed_router(self.app, route),
            serializer=config.serializer(self.app),
            retry=False,
            ignore_result=True,
            add_to_parent=False,
            headers={messages.STEP_HEADER: offer.step_key},
            **messages.labels(offer),
            **options,
        )

    def _connect(self) -> Producer:
        connection = self.app.connection_for_write(connect_timeout=_TIMEOUT, transport_options={"max_retries": 0})
        connection.transport_options |= timeout_options(connection, _TIMEOUT)
        producer: Producer = self.app.amqp.Producer(connection, auto_declare=False)
        return producer
