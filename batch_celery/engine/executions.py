"""Locking and changing an execution's row.

The lock order is: instance, root execution, its descendants, units. Whoever starts, ends or requeues a unit holds the
root's lock. A claim and a chunk's commit lock only their unit.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.errors import NotFound, StateConflict
from batch_celery.model import codec, limits
from batch_celery.model.caching import cached_property
from batch_celery.model.graph import Graph, in_parallel
from batch_celery.model.position import Position
from batch_celery.model.results import Outcome
from batch_celery.model.status import Status
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import executions, subscriptions

_BY_ID = executions.c.id == sa.bindparam("execution")
_UPDATE = executions.update().where(_BY_ID)
_LOCK_ONLY = sa.select(executions.c.id).where(_BY_ID).with_for_update(key_share=True)


@dataclass
class LockedExecution:
    """An execution whose tree this transaction has locked."""

    tx: RepositoryTransaction
    id: int
    root_id: int
    instance_id: int
    number: int
    job_name: str
    definition_id: str
    parent_unit_id: int | None
    runner: str | None
    status: str
    verdict: Outcome | None
    position: Position
    started_at: datetime | None
    trace_context: str | None
    has_subscriptions: bool
    """Whether its job has any; see `subscriptions`."""

    def __post_init__(self) -> None:
        self.root_id = self.root_id or self.id
        load_status(self.status)

    @cached_property
    def graph(self) -> Graph:
        return definitions.load(self.tx.repository, self.tx.connection, self.definition_id)

    @property
    def stopping(self) -> bool:
        return self.status == Status.STOPPING

    def update(self, **values: object) -> None:
        """Change columns of the row, and the attributes that stand for them."""
        self.tx.send(_UPDATE, {"execution": self.id, **values})
        vars(self).update({name: value for name, value in values.items() if name in vars(self)})


_COLUMNS = [executions.c[field.name] for field in fields(LockedExecution) if field.name in executions.c]
_SUBSCRIBED = sa.select(sa.func.count() > 0).where(subscriptions.c.job_name == executions.c.job_name).scalar_subquery()
_LOCK: sa.Executable = sa.select(*_COLUMNS, _SUBSCRIBED).where(_BY_ID).with_for_update(key_share=True)


def lock_tree(tx: RepositoryTransaction, root_id: int) -> None:
    """The lock is taken before the transaction's next statement runs."""
    tx.send(_LOCK_ONLY, {"execution": root_id})


def lock(tx: RepositoryTransaction, execution_id: int, root_id: int | None) -> LockedExecution:
    return send_lock(tx, execution_id, root_id)()


def send_lock(tx: RepositoryTransaction, execution_id: int, root_id: int | None) -> Callable[[], LockedExecution]:
    """Like `lock`, but statements that are sent before the result is asked for share its round trip."""
    if root_id not in (None, execution_id):
        lock_tree(tx, root_id)
    answer = tx.send(_LOCK, {"execution": execution_id})

    def locked() -> LockedExecution:
        if (row := answer.first()) is None:
            raise no_such_execution(execution_id)
        return LockedExecution(tx, *row)

    return locked


def no_such_execution(execution_id: object) -> NotFound:
    return NotFound(
        f"There is no execution {execution_id}. `celery -A APP batch list` shows the recent ones. One that is launched "
        "inside a transaction exists only if and when that commits."
    )


def merge_job_state(execution: LockedExecution, step_name: str, changes: dict[str, list[Any]]) -> None:
    """Apply a step's changes: `[value]` sets a key and `[]` removes it."""
    query = sa.select(executions.c.job_state, executions.c.job_state_writers).where(executions.c.id == execution.id)
    text, writers = execution.tx.connection.execute(query).one()
    state, specs = codec.loads(text), execution.graph["steps"]
    for key, value in changes.items():
        differs = value != ([state[key]] if key in state else [])
        # Check every step that wrote the present value, so that the order of the branches makes no difference.
        rivals = [name for name in writers.get(key, ()) if in_parallel(specs.get(name, {}), specs[step_name])]
        if differs and rivals:
            raise StateConflict(
                f"Steps {rivals[0]!r} and {step_name!r} run in parallel and wrote different values to "
                f"job_state[{key!r}]. Give each branch a key of its own."
            )
        writers[key] = [step_name] if differs else sorted({step_name, *writers.get(key, ())})
        state.pop(key, None)
        state.update({key: value[0]} if value else {})
    execution.update(job_state=codec.dumps(state, "job_state", limits.STATE_BYTES), job_state_writers=writers)
