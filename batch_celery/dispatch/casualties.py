"""Recovering the units of this worker's own tasks, when they end without having stored an outcome."""

import logging
from dataclasses import dataclass
from functools import partial

from batch_celery.errors import RepositoryUnavailable
from batch_celery.model.results import Outcome
from batch_celery.repository import recovery
from batch_celery.repository.faults import Busy
from batch_celery.repository.lifelines import is_dead
from batch_celery.repository.store import Repository

log = logging.getLogger("batch_celery")


@dataclass(frozen=True)
class Casualty:
    reason: str
    which: recovery.Whose
    outcome: Outcome | None = None
    """How the unit ends. None if it was lost, and may be taken over."""


class Casualties:
    """Reports come from the event loop, which must not wait for SQL. They are kept until the database has them."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._queue: list[Casualty] = []
        self._suspects: dict[str, set[int]] = {}

    def report(self, casualty: Casualty) -> None:
        if casualty not in self._queue:
            self._queue.append(casualty)

    def watch(self, source: str, node_id: str, pids: set[int]) -> None:
        """Notice dead pool processes without Celery, which takes seconds, and never does while its broker is down."""
        dead = {pid for pid in pids if is_dead(pid)}
        # Only the second time: a process that Celery has just killed on purpose is about to be reported.
        for pid in dead & self._suspects.get(source, set()):
            self.report(Casualty(f"its process, {pid}, died", recovery.Whose(node_id, pid=pid)))
        self._suspects[source] = dead

    def settle(self) -> None:
        """In order, so that a termination or a time limit is not taken for the death that follows it."""
        trouble = None
        put_off: set[str] = set()
        for casualty in self._queue.copy():
            settle = partial(recovery.settle, which=casualty.which, reason=casualty.reason, outcome=casualty.outcome)
            try:
                settled = self.repository.transact(partial(settle, spare=put_off), wait=False)
            except Exception as error:
                if isinstance(error, RepositoryUnavailable) and not isinstance(error, Busy):
                    raise
                put_off.update(filter(None, [casualty.which.task_id]))
                trouble = error  # It may never go away, so the units of other jobs do not wait for it.
                continue
            for unit in settled:
                log.warning("%s was cut off: %s.", unit, casualty.reason)
            self._queue.remove(casualty)
        if trouble is not None:
            raise trouble
