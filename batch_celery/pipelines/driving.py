"""Who takes a turn, and under which lock: the pipeline's step, its rounds and operators.

Each first makes a draft without the lock. That calls the user's code, and the turn then finds the answers ready.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.engine import launching, queueing
from batch_celery.engine.executions import lock
from batch_celery.engine.launching import Launch
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit, get_unit
from batch_celery.errors import InvalidAction
from batch_celery.model import codec
from batch_celery.model.nodes import Node
from batch_celery.model.params import CheckedParams
from batch_celery.model.settings import LOCAL
from batch_celery.model.status import Status
from batch_celery.pipelines.answers import Answers, Unanswered
from batch_celery.pipelines.draft import Draft
from batch_celery.pipelines.plan import EVALUATION, STEP, Plan, external_names, member_keys, plan_of
from batch_celery.pipelines.store import evaluation_units, member_rows, watching
from batch_celery.pipelines.turn import HALTED, Turn
from batch_celery.pipelines.world import Fault
from batch_celery.queries import execution_records
from batch_celery.repository.schema import Phase
from batch_celery.runtime.extension_steps import ExtensionStep

if TYPE_CHECKING:
    from batch_celery.pipelines.pipeline import Pipeline

T = TypeVar("T")

_OVER = (Status.COMPLETED, Status.ABANDONED)


@dataclass(frozen=True, repr=False)
class PipelineStep(ExtensionStep):
    """A pipeline's one step. It opens the execution, and then waits while its evaluations launch the members."""

    kind = STEP
    auxiliary_kinds = (EVALUATION,)
    name = STEP

    pipeline: Pipeline

    def run(self, unit: Unit) -> None:
        pipeline, repository = self.pipeline, self.pipeline.batch.repository
        plan = plan_of(execution_records.graph(repository, execution_records.get(repository, unit.execution_id)))
        if (node := self._better_node(unit, plan)) is not None:
            return repository.transact(partial(queueing.place_on, unit=unit, node_id=node.id))
        if unit.stage == watching.VERIFY:
            evaluation_units.outwait(repository, unit.instance_id, sorted(external_names(plan)))
        if unit.kind == STEP:
            return _take_turn(pipeline, unit.instance_id, Draft.open, partial(_open, pipeline, unit))
        read = partial(Draft.read_inbox, verify=unit.stage == watching.VERIFY)
        return _take_turn(pipeline, unit.instance_id, read, partial(_round, pipeline, unit))

    def completed_instances(self, instance_id: int) -> sa.Select[int]:
        return member_rows.completed_instances(instance_id)

    def _better_node(self, unit: Unit, plan: Plan) -> Node | None:
        """In a rolling deploy, this worker may lack a member that the run was launched with. Another may have it."""
        if unit.handler == LOCAL or (needed := member_keys(plan)) <= member_keys(self.pipeline.plan):
            return None
        cluster = nodes.current(self.pipeline.batch.repository)
        able = [node for node in cluster if node.can_run(unit.job_name, unit.queue, *needed)]
        return min(able, key=lambda node: node.load / node.slots, default=None)


def act(pipeline: Pipeline, pipeline_id: int, action: Callable[[Draft], None], *, revives: bool) -> int:
    """Carry out an operator's action, and return the id of the pipeline's latest execution."""

    def prepare(draft: Draft) -> None:
        draft.read_inbox()
        draft.rules.settle()
        action(draft)

    return _take_turn(pipeline, pipeline_id, prepare, partial(_act, pipeline, pipeline_id, prepare, revives))


def _take_turn(
    pipeline: Pipeline,
    pipeline_id: int,
    prepare: Callable[[Draft], None],
    work: Callable[[Answers, RepositoryTransaction], T],
) -> T:
    """Run `work` in a transaction. `prepare` does to a draft what `work` does to its turn."""
    answers = Answers()
    while True:
        _rehearse(pipeline, pipeline_id, prepare, answers)
        try:
            with answers.locked():
                return pipeline.batch.repository.transact(partial(work, answers))
        except Unanswered as question:
            # More news has come since the draft was made.
            question.answer()


def _rehearse(pipeline: Pipeline, pipeline_id: int, prepare: Callable[[Draft], None], answers: Answers) -> None:
    # Rows that are read without the lock may not fit together. An error that is real comes again in the turn.
    with pipeline.batch.repository.read() as connection, suppress(Exception):
        last = launching.latest_execution(connection, pipeline_id)
        if last is not None and last.status not in _OVER:
            draft = Draft(pipeline, connection, last, answers, live=last.status in (Status.STARTING, Status.STARTED))
            prepare(draft)
            for node in draft.ready():
                with suppress(Fault):
                    draft.world.calls.for_launch(node)


def _act(
    pipeline: Pipeline,
    pipeline_id: int,
    prepare: Callable[[Draft], None],
    revives: bool,
    answers: Answers,
    tx: RepositoryTransaction,
) -> int:
    execution, last = evaluation_units.lock_latest(tx, pipeline_id)
    if last.status in _OVER:
        raise InvalidAction(f"The pipeline is {last.status}, as execution {last.id}, so its members cannot be changed.")
    at = watching.anchor(tx.connection, pipeline_id)
    turn = Turn(pipeline, execution, at.step if at and at.step.phase == Phase.WAITING else None, answers)
    prepare(turn)
    if revives and _has_halted(last):
        _revive(turn, last)
    turn.finish()
    return max(execution.id, turn.ledger.root.execution_id or 0)


def _open(pipeline: Pipeline, unit: Unit, answers: Answers, tx: RepositoryTransaction) -> None:
    execution = lock(tx, unit.execution_id, unit.root_id)
    turn = Turn(pipeline, execution, queueing.make_wait(tx, unit), answers)
    turn.open()
    turn.finish()


def _round(pipeline: Pipeline, unit: Unit, answers: Answers, tx: RepositoryTransaction) -> None:
    assert unit.parent_id is not None
    if get_unit(tx.connection, unit.parent_id).phase is None:
        return _late_round(pipeline, unit, answers, tx)
    execution = lock(tx, unit.execution_id, unit.root_id)
    queueing.delete_auxiliary(tx, unit)
    step = get_unit(tx.connection, unit.parent_id)
    if step.phase == Phase.WAITING:
        turn = Turn(pipeline, execution, step, answers)
        turn.read_inbox(verify=unit.stage == watching.VERIFY)
        turn.finish()
    elif step.phase is None and member_rows.inbox(tx.connection, unit.instance_id, 1):
        # It ended while we waited for its lock, and the instance's lock may not be taken after that one.
        watching.wake(tx, unit.instance_id)
    return None


def _late_round(pipeline: Pipeline, unit: Unit, answers: Answers, tx: RepositoryTransaction) -> None:
    """The round's execution has ended. Its news is for the next one, which a member that has moved on brings about."""
    execution, last = evaluation_units.lock_latest(tx, unit.instance_id)
    queueing.delete_auxiliary(tx, unit)
    if Status(last.status).is_running:
        watching.wake(tx, unit.instance_id)
    elif last.status in (Status.FAILED, Status.STOPPED):
        turn = Turn(pipeline, execution, None, answers)
        turn.read_inbox()
        if turn.members_moved and _has_halted(last):
            _revive(turn, last)
        turn.finish()


def _has_halted(last: Any) -> bool:
    """Whether the pipeline is only waiting for help. One that ran under `run` is not given to the workers."""
    return bool(last.status == Status.FAILED and last.runner is None and last.error and last.error.type == HALTED)


def _revive(turn: Turn, last: Any) -> None:
    """Start the next execution. Unlike a restart, it runs no failed member again."""
    params = CheckedParams(codec.loads(last.params), codec.loads(turn.instance.params))
    request = Launch(
        last.job_name,
        turn.execution.graph,
        params,
        key=turn.instance.params_key,
        params_checked=last.params_checked,
        keeps_graph=True,
    )
    turn.ledger.root.execution_id = launching.launch(turn.tx, request)
