"""`ctx`: what user code sees of the running step."""

from __future__ import annotations

import copy
import hashlib
import logging
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from batch_celery.cluster import nodes
from batch_celery.engine import claims, partitions
from batch_celery.errors import BatchError, StepError
from batch_celery.model import codec
from batch_celery.model.caching import cached_property
from batch_celery.model.context import StepContext
from batch_celery.model.nodes import Node
from batch_celery.model.params import Params
from batch_celery.model.step_executions import StepExecution
from batch_celery.queries import execution_records
from batch_celery.queries.step_executions import LatestSteps
from batch_celery.runtime.state import snapshot_of

if TYPE_CHECKING:
    from sqlalchemy import Connection, Table
    from sqlalchemy.orm import Session

    from batch_celery.runtime.claim import ClaimedUnit

running: ContextVar[StepContext] = ContextVar("batch_step")


def current_step() -> StepContext:
    """The context of the step that this thread is running, for code that is not handed `ctx`, such as a processor."""
    if (ctx := running.get(None)) is None:
        raise BatchError("current_step() was called outside a step. It works only in the thread that runs one.")
    return ctx


def claim_of(ctx: StepContext) -> ClaimedUnit:
    """The claim behind a `ctx`, for the library's own readers, writers and extensions."""
    return cast(ClaimContext, ctx)._run


def note_update(table: Table, connection: Connection) -> None:
    """Tell the running step, if any, that a writer is updating rows of this table; see `runtime.objects.unsaved`."""
    if (ctx := running.get(None)) is not None:
        claim_of(ctx).transaction.objects.unsaved.note_update(table, connection)


class ClaimContext(StepContext):
    """The `ctx` of a claimed unit."""

    def __init__(self, run: ClaimedUnit, params: Params) -> None:
        unit = run.unit
        self._run, self._unit, self._repository = run, unit, run.reads
        self._job_state: JobState | None = None
        self.job_name = unit.job_name
        self.step_name = unit.step_name
        self.partition_name = unit.partition_name
        self.execution_id = unit.execution_id
        self.attempt = unit.attempt
        self._params = params
        self._name_call: Callable[[], str] | None = None
        """Set while a processor or a writer runs, whose `idempotency_key` names its items."""
        self.partition = Params(codec.loads(unit.partition_values) if unit.partition_values else {})
        self.fence = unit.id << 20 | unit.attempt

    @cached_property
    def params(self) -> Params:
        return Params(copy.deepcopy(dict(self._params)))

    @property
    def state(self) -> dict[str, Any]:
        checkpoint = self._run.checkpoint
        self._run.transaction.protect("state", lambda: snapshot_of(vars(checkpoint), "state"))
        return checkpoint.state

    @property
    def job_state(self) -> MutableMapping[str, Any]:
        if self._job_state is None:
            stored = execution_records.job_state(self._repository, self.execution_id)
            self._job_state = JobState(stored, self._run.checkpoint.job_state, self.partition_name)
        job_state = self._job_state
        self._run.transaction.protect("job_state", job_state.snapshot)
        return job_state

    @cached_property
    def steps(self) -> Mapping[str, StepExecution]:
        return LatestSteps(self._repository, self._unit.instance_id, self._unit.parent_id or self._unit.id)

    @property
    def previous(self) -> StepExecution | None:
        name = self._unit.previous_step
        return None if name is None else self.steps[name]

    @property
    def nodes(self) -> list[Node]:
        job = self._run.job
        keys = job.steps[self.step_name].unit_keys() if self.step_name in job.steps else []
        cluster = nodes.current(self._repository)
        return [node for node in cluster if node.can_run(self.job_name, self._unit.queue, *keys)]

    @property
    def connection(self) -> Connection:
        return self._run.transaction.connection

    @property
    def session(self) -> Session:
        return self._run.transaction.session

    @contextmanager
    def read_connection(self) -> Iterator[Connection]:
        with self._run.transaction.reading() as connection:
            yield connection

    @cached_property
    def step_key(self) -> str:
        unit = self._unit
        identity = [self._repository.id, unit.instance_id, unit.step_name, unit.visit, unit.partition_name]
        return hashlib.sha256(codec.dumps(identity).encode()).hexdigest()[:32]

    @property
    def idempotency_key(self) -> str:
        if self._name_call is not None:
            return f"{self.step_key}-{self._name_call()}"
        self._run.checkpoint.pinned = True
        return f"{self.step_key}-{self._run.piece}"

    @property
    def stopping(self) -> bool:
        run = self._run
        run.told_to_stop = run.told_to_stop or run.stop_seen() or run.reason_to_leave() is not None
        return run.told_to_stop

    def partition_writer_checkpoints(self, containing: str) -> list[Any]:
        if self.partition_name is None:
            return []
        with self._repository.read() as connection:
            found = partitions.other_checkpoints(connection, self._unit, containing)
        return [codec.loads(text).get("writer") for text in found]

    def check_owner(self) -> None:
        with self._repository.read() as connection:
            claims.check_owner(connection, self._unit)

    @cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        return _StepLog(logging.getLogger("batch_celery.step"), {"batch_step": str(self._unit)})


class JobState(UserDict[str, Any]):
    def __init__(self, stored: dict[str, Any], pending: dict[str, list[Any]], partition: str | None) -> None:
        self._stored, self._partition = stored, partition
        self._assigned = dict.fromkeys(pending)
        self.data = {key: copy.deepcopy(value) for key, value in stored.items() if key not in pending}
        self.data |= {key: value[0] for key, value in pending.items() if value}

    def __setitem__(self, key: str, value: Any) -> None:
        self._check_writable(key)
        self._assigned[key] = None
        self.data[key] = value

    def __delitem__(self, key: str) -> None:
        self._check_writable(key)
        del self.data[key]
        self._assigned[key] = None

    def copy(self) -> Any:
        return dict(self.data)

    def changes(self) -> dict[str, list[Any]]:
        """What was assigned, removed or changed in place."""
        changed = [key for key, value in self.data.items() if key not in self._stored or value != self._stored[key]]
        for key in changed:
            self._check_writable(key)
        return {key: [self.data[key]] if key in self.data else [] for key in (*self._assigned, *changed)}

    def snapshot(self) -> Callable[[], None]:
        restore_data, restore_assigned = snapshot_of(vars(self), "data"), snapshot_of(vars(self), "_assigned")

        def restore() -> None:
            restore_data()
            restore_assigned()

        return restore

    def _check_writable(self, key: str) -> None:
        if self._partition is not None:
            raise StepError(
                f"Partition {self._partition!r} changed job_state[{key!r}], but partitions only read it. Write to "
                "ctx.state; later steps find that in ctx.steps[name].partitions."
            )


class _StepLog(logging.LoggerAdapter[logging.Logger]):
    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        name = str((self.extra or {})["batch_step"])
        options["stacklevel"] = options.get("stacklevel", 1) + 1
        super().log(level, f"{name.replace('%', '%%') if args else name}: {msg}", *args, **options)
