"""The names, arguments and headers of the Celery task that runs a unit. The task only points at the unit's row."""

import uuid
from typing import Any, NamedTuple

from batch_celery.engine.units import ERRAND, Offer
from batch_celery.model.text import redact

BROKER_TASK = "batch.run"
"""Comes through the broker. It is acknowledged early, so that the broker does not deliver a long step again."""
POLLED_TASK = "batch.run_taken"
"""Made by the poller for a unit from the database. It is acknowledged late, which tells the poller of the free slot."""

STEP_HEADER = "batch_step"
"""The key of the step, so that a worker whose code lacks it can leave it unclaimed."""
LIMITS_HEADER = "batch_time_limits"
"""The hard and the soft limit that the pool enforces. Only the main process knows the worker's own."""
CHUNK_LIMIT_HEADER = "batch_chunk_limit"
"""The shorter of the app's hard and soft limits, whatever limits the step has itself."""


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
    partition = "" if offer.partition_name is None else f", partition={redact(offer.partition_name)!r}"
    return {
        "shadow": f"{offer.job_name}.{offer.step_name}",
        "argsrepr": "()" if offer.kind == ERRAND else f"(execution={offer.execution_id}{partition})",
        "kwargsrepr": "{}",
    }


def new_task_id() -> str:
    """Every claim gets a new id, since workers remember the ids that were revoked."""
    return str(uuid.uuid4())


def polled_headers(offer: Offer, task_id: str) -> dict[str, Any]:
    limits = [offer.time_limit, offer.soft_time_limit]
    return {"id": task_id, "root_id": task_id, "task": POLLED_TASK, "timelimit": limits, **labels(offer)}
