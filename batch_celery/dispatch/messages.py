"""The Celery task that stands for one attempt at a unit. It only points at the row."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from celery import Celery

from batch_celery.dispatch import config
from batch_celery.model.results import describe
from batch_celery.repository.units import Offer

log = logging.getLogger("batch_celery")

SENT_TASK = "batch.run"
"""Comes through the broker, and is acknowledged early: a long step must not be delivered again."""
TAKEN_TASK = "batch.run_taken"
"""Taken from the database by the worker itself. Its late acknowledgement tells us that the slot is free."""

_TIMEOUT = 2.0
_TIMEOUTS = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")


class Pointer(NamedTuple):
    """A task's arguments."""

    repository_id: str
    job_name: str
    unit_id: int
    attempt: int


def pointer(repository_id: str, offer: Offer) -> list[Any]:
    return list(Pointer(repository_id, offer.job_name, offer.id, offer.attempt))


def labels(offer: Offer) -> dict[str, str]:
    """What logs and Flower show. The partition stays out of the name, since each name becomes a metric's label."""
    partition = "" if offer.partition_name is None else f", partition={offer.partition_name!r}"
    return {
        "shadow": f"{offer.job_name}.{offer.step_name}",
        "argsrepr": f"(execution={offer.execution_id}{partition})",
        "kwargsrepr": "{}",
    }


def taken_headers(offer: Offer) -> dict[str, Any]:
    # A new id every time, since workers remember revoked ones.
    task_id, limits = str(uuid.uuid4()), [offer.time_limit, offer.soft_time_limit]
    return {"id": task_id, "root_id": task_id, "task": TAKEN_TASK, "timelimit": limits, **labels(offer)}


class Publisher:
    """Sends offers on a connection of its own, with time-outs, so that a dead broker holds up no commit."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self._pid = 0

    def publish(self, repository_id: str, offers: Sequence[Offer], pause_after_failure: float) -> None:
        if self._pid != os.getpid():
            self._lock, self._resume_at = threading.Lock(), 0.0
            self._producer: Any = None
            self._pid = os.getpid()
        with self._lock:
            try:
                for offer in offers if time.monotonic() >= self._resume_at else ():
                    self._send(repository_id, offer)
            except Exception as error:
                self._resume_at = time.monotonic() + pause_after_failure
                log.warning(
                    "The broker took no message (%s). Workers will find the work in the database.", describe(error)
                )

    def close(self) -> None:
        if self._pid == os.getpid() and self._producer is not None:
            with suppress(Exception):
                self._producer.connection.collect()
            self._producer = None

    def _send(self, repository_id: str, offer: Offer) -> None:
        was_connected = self._producer is not None
        if not was_connected:
            options = {"max_retries": 0, **dict.fromkeys(_TIMEOUTS, _TIMEOUT)}
            connection = self.app.connection_for_write(connect_timeout=_TIMEOUT, transport_options=options)
            self._producer = self.app.amqp.Producer(connection, auto_declare=False)
        route = {
            name: value
            for name in ("queue", "priority", "time_limit", "soft_time_limit")
            if (value := getattr(offer, name))
        }
        try:
            self.app.send_task(
                SENT_TASK,
                pointer(repository_id, offer),
                producer=self._producer,
                serializer=config.serializer(self.app),
                retry=False,
                ignore_result=True,
                add_to_parent=False,
                **labels(offer),
                **route,
            )
        except Exception:
            self.close()
            if not was_connected:
                raise
            # The broker may have been restarted since this connection was last used.
            self._send(repository_id, offer)
