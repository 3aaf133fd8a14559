"""The implementation of `ctx`. `model.context` documents what it offers."""

from __future__ import annotations

import copy
import hashlib
import logging
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from batch_celery.cluster import nodes
from batch_celery.engine import commits, last_runs, partitions
from batch_celery.engine.rates import Permits
from batch_celery.errors import BatchError
from batch_celery.model import codec
from batch_celery.model.caching import cached_property
from batch_celery.model.context import StepContext
from batch_celery.model.for_each import rates_of
from batch_celery.model.last_run import LastRun
from batch_celery.model.nodes import Node
from batch_celery.model.params import Params
from batch_celery.model.raising import contextmanager
from batch_celery.model.rates import Rate, check_rates
from batch_celery.model.step_executions import StepExecution
from batch_celery.model.text import redact
from batch_celery.queries.step_executions import LatestSteps
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.undo.state import snapshot_of

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

running: ContextVar[StepContext] = ContextVar("batch_step")


def current_step() -> StepContext:
    """The context of the step that this thread is running, for code that is not handed `ctx`, such as a processor."""
    if (ctx := running.get(None)) is None:
        raise BatchError("current_step() was called outside a step. It works only in the thread that runs one.")
    return ctx


def claim_of(ctx: StepContext) -> ClaimedUnit:
    """The claim behind a `ctx`, for the library's own readers, writers and extensions."""
    return cast(ClaimContext, ctx)._claim


class ClaimContext(StepContext):
    """The `ctx` of a claimed unit."""

    def __init__(self, claim: ClaimedUnit, params: Params) -> None:
        unit = claim.unit
        self._claim, self._unit, self._repository = claim, unit, claim.reads
        self.job_name = unit.job_name
        self.step_name = unit.step_name
        self.partition_name = unit.partition_name
        self.execution_id = unit.execution_id
        self.attempt = unit.attempt
        self._params = params
        self._permits: dict[Rate, Permits] = {}
        self._thread = threading.get_ident()
        self._commits_at_turn: int | None = None
        self.partition = Params(codec.loads(unit.partition_values) if unit.partition_values else {})
        # A restart has a higher unit id, and a takeover has a higher attempt.
        self.fence = (unit.id << 20) + unit.attempt

    @cached_property
    def params(self) -> Params:
        return Params(copy.deepcopy(dict(self._params)))

    @property
    def state(self) -> dict[str, Any]:
        checkpoint = self._claim.checkpoint
        self._claim.transaction.protect("state", lambda: snapshot_of(vars(checkpoint), "state"))
        return checkpoint.state

    @property
    def job_state(self) -> MutableMapping[str, Any]:
        job_state = self._claim.job_state()
        self._claim.transaction.protect("job_state", job_state.snapshot)
        return job_state

    @cached_property
    def last_run(self) -> LastRun | None:
        repository, per = self._claim.worker.repository, self._claim.job.last_run_per
        return last_runs.of_instance(repository, self.job_name, self._unit.instance_id, per)

    @cached_property
    def steps(self) -> Mapping[str, StepExecution]:
        return LatestSteps(self._repository, self._unit.instance_id, self._unit.parent_id or self._unit.id)

    @property
    def previous(self) -> StepExecution | None:
        name = self._unit.previous_step
        return None if name is None else self.steps[name]

    @property
    def nodes(self) -> list[Node]:
        job = self._claim.job
        keys = job.steps[self.step_name].unit_keys() if self.step_name in job.steps else []
        cluster = nodes.current(self._repository)
        return [node for node in cluster if node.can_run(self.job_name, self._unit.queue, *keys)]

    @property
    def connection(self) -> Connection:
        return self._claim.transaction.connection

    @property
    def session(self) -> Session:
        return self._claim.orm.session

    @contextmanager
    def read_connection(self) -> Iterator[Connection]:
        with self._claim.transaction.reading() as connection:
            yield connection

    @cached_property
    def step_key(self) -> str:
        unit = self._unit
        identity = [self._repository.id, unit.instance_id, unit.step_name, unit.visit, unit.partition_name]
        return hashlib.sha256(codec.dumps(identity).encode()).hexdigest()[:32]

    @property
    def idempotency_key(self) -> str:
        if self._claim.name_items is not None:
            return f"{self.step_key}-{self._claim.name_items()}"
        self._claim.checkpoint.pinned = True
        return f"{self.step_key}-{self._claim.key_suffix}"

    @property
    def stopping(self) -> bool:
        return self._claim.interruptions.tell_user_code()

    def partition_writer_checkpoints(self, containing: str) -> list[Any]:
        if self.partition_name is None:
            return []
        with self._repository.read() as connection:
            found = partitions.other_checkpoints(connection, self._unit, containing)
        return [codec.loads(text).get("writer") for text in found]

    def wait_for(self, rate: Rate) -> None:
        self.permits(rate).wait(self._look_up)
        self._commits_at_turn = self._claim.counts.commits

    def _look_up(self) -> None:
        claim = self._claim
        # A listener may run because of the stop, and a thread of the user's may drop what is raised in it.
        if claim.name_items is not None and threading.get_ident() == self._thread:
            claim.interruptions.poll_stop()
            claim.interruptions.end_wait(has_sent=self._commits_at_turn == claim.counts.commits)

    def permits(self, rate: Rate) -> Permits:
        if rate not in self._permits:
            worker, here = self._claim.worker, f"step {self.step_name!r} of job {self.job_name!r}"
            defined = rates_of({name: job.steps for name, job in worker.jobs.items()})
            check_rates([*defined, *((each, here) for each in [*self._permits, rate])])
            self._permits.setdefault(rate, Permits(worker.repository, rate))
        return self._permits[rate]

    def check_owner(self) -> None:
        with self._repository.read() as connection:
            commits.check_owner(connection, self._unit)

    @cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        attributes = {
            "batch_step": str(self._unit),
            "batch_execution_id": self.execution_id,
            "batch_job_name": self.job_name,
            "batch_step_name": self.step_name,
            "batch_partition_name": self.partition_name and redact(self.partition_name),
        }
        return _StepLog(logging.getLogger("batch_celery.step"), attributes)


class _StepLog(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return msg, {**kwargs, "extra": {**(kwargs.get("extra") or {}), **(self.extra or {})}}

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        name = str((self.extra or {})["batch_step"])
        options["stacklevel"] = options.get("stacklevel", 1) + 1
        super().log(level, f"{name.replace('%', '%%') if args else name}: {msg}", *args, **options)
