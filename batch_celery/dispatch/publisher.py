"""Sending to the broker without ever depending on it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Celery
from celery.app import routes

from batch_celery.dispatch import config, messages, routing
from batch_celery.dispatch.worker import broker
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
        self._producer: Any = None

    def publish(self, repository_id: str, offers: Sequence[Offer]) -> None:
        for offer in offers:
            self._send(partial(self._send_task, repository_id, offer))

    def announce(self, hostname: str, ended_id: str, summary: dict[str, Any], headers: dict[str, Any]) -> None:
        """Tell monitors that one task of a streak has succeeded and the next has started, in one message."""

        def send(producer: Any) -> None:
            events = self.app.events.Dispatcher(
                channel=producer.channel, hostname=hostname, buffer_group=["task"], buffer_while_offline=False
            )
            events.send("task-succeeded", uuid=ended_id, **summary)
            shown = {"name": headers["shadow"], "args": headers["argsrepr"], "kwargs": headers["kwargsrepr"]}
            events.send("task-received", uuid=headers["id"], root_id=headers["root_id"], retries=0, **shown)
            events.send("task-started", uuid=headers["id"])
            events.flush()

        self._send(send)

    def close(self) -> None:
        if self._pid == os.getpid() and self._producer is not None:
            with suppress(Exception):
                self._producer.connection.collect()
            self._producer = None

    @cached_property
    def _ranks_steps_last(self) -> bool:
        return routing.ranks_steps_last(self.app, self.jobs.values())

    def _send_task(self, repository_id: str, offer: Offer, producer: Any) -> None:
        arguments = messages.pointer(repository_id, offer)
        route = routing.route_of(self.app, messages.SENT_TASK, arguments)
        options = {name: value for name in _LIMITS if (value := getattr(offer, name))}
        if queue := offer.queue or routing.queue_of(self.app, route):
            # Straight to the queue. An exchange in task_routes would override it, and may not have been declared.
            options |= {"queue": queue, "exchange": "", "routing_key": queue}
        # Where no step has a priority, steps keep their place among the app's own tasks.
        if offer.priority or self._ranks_steps_last:
            options["priority"] = routing.convert_priority(producer.connection, offer.priority)
        self.app.send_task(
            messages.SENT_TASK,
            arguments,
            producer=producer,
            # The app's own router might raise.
            router=routes.Router([lambda *_, **__: route], self.app.amqp.queues, app=self.app),
            serializer=config.serializer(self.app),
            retry=False,
            ignore_result=True,
            add_to_parent=False,
            headers={messages.STEP_HEADER: offer.step_key},
            **messages.labels(offer),
            **options,
        )

    def _send(self, send: Callable[[Any], None]) -> None:
        if self._pid != os.getpid():
            self._lock, self._resume_at = threading.Lock(), 0.0
            self._producer = None
            self._pid = os.getpid()
        with self._lock:
            while time.monotonic() >= self._resume_at:
                was_connected = self._producer is not None
                try:
                    self._producer = self._producer or self._connect()
                    if time.monotonic() - self._pinged_at > _PING_INTERVAL:
                        broker.ping(self._producer.connection, _TIMEOUT)
                        self._pinged_at = time.monotonic()
                    return send(self._producer)
                except Exception as error:
                    self.close()
                    # An old connection earns a second try, since the broker may have been restarted.
                    if not was_connected:
                        self._resume_at = time.monotonic() + _PAUSE_AFTER_FAILURE
                        log.warning(
                            "The broker took no message (%s). Connected workers will find the work in the database.",
                            describe(error),
                        )
        return None

    def _connect(self) -> Any:
        connection = self.app.connection_for_write(connect_timeout=_TIMEOUT, transport_options={"max_retries": 0})
        connection.transport_options |= broker.time_limits(connection, _TIMEOUT)
        return self.app.amqp.Producer(connection, auto_declare=False)
