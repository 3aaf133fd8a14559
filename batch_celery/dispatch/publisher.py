"""Sending to the broker without ever depending on it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Celery

from batch_celery.dispatch import config, messages
from batch_celery.model.results import describe
from batch_celery.repository.units import Offer

log = logging.getLogger("batch_celery")

_TIMEOUT = 2.0
_TIMEOUTS = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
_PAUSE_AFTER_FAILURE = 5.0
_ROUTE = ("queue", "priority", "time_limit", "soft_time_limit")


class Publisher:
    """Has a connection of its own, with time-outs, so that a dead or frozen broker holds up no step."""

    def __init__(self, app: Celery) -> None:
        self.app = app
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

    def _send_task(self, repository_id: str, offer: Offer, producer: Any) -> None:
        self.app.send_task(
            messages.SENT_TASK,
            messages.pointer(repository_id, offer),
            producer=producer,
            serializer=config.serializer(self.app),
            retry=False,
            ignore_result=True,
            add_to_parent=False,
            **messages.labels(offer),
            **{name: value for name in _ROUTE if (value := getattr(offer, name))},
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
        options = {"max_retries": 0, **dict.fromkeys(_TIMEOUTS, _TIMEOUT)}
        connection = self.app.connection_for_write(connect_timeout=_TIMEOUT, transport_options=options)
        return self.app.amqp.Producer(connection, auto_declare=False)
