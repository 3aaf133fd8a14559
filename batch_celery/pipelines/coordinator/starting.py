"""Launches a member's job, and chooses the instance that it runs as.

By default, a member runs the same instance as a launch by hand with the same parameters would. So the work is done
once, whoever starts it. If that instance is already running or has completed, the member adopts its execution. It
refuses to do so where that could leave work undone.
"""

from __future__ import annotations

import uuid
from functools import partial
from itertools import pairwise

from batch_celery.engine import instance_keys, launching
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.launching import NEW_PREFIX, Launch
from batch_celery.errors import AlreadyComplete, AlreadyRunning, InvalidParameters, LaunchRefused
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.params import CheckedParams, ParamsModel
from batch_celery.model.status import Status
from batch_celery.model.text import redact
from batch_celery.pipelines.coordinator.read_only import ReadOnlyEvaluation
from batch_celery.pipelines.rules import predecessors
from batch_celery.pipelines.rules.environment import MemberError
from batch_celery.pipelines.rules.records import MemberRecord, MemberState
from batch_celery.pipelines.store import execution_rows, member_rows, watch_rows

_TELL_APART = (
    "Give the job a parameter that tells the runs apart, or the member new=True (run it each time) or shared=True "
    "(once)."
)
_BY_HAND = (
    "If the work is still needed, run the job by hand as a new instance, which repeats all that it has done. "
    "Then set this member's state."
)


def start(evaluation: ReadOnlyEvaluation, execution: LockedExecution, member: MemberRecord) -> None:
    """`execution` is the pipeline's. A job that cannot be launched puts its member in ERROR."""
    try:
        execution_id, launched = _launch(evaluation, execution, member)
    except (MemberError, LaunchRefused, InvalidParameters) as error:
        return evaluation.rules.fail(member, f"Its job could not be launched. {error}")
    instance_id, number = execution_rows.instance_of(evaluation.connection, execution_id)
    # An instance that is older than the watch may have ended, or be ending now, without sending a notice.
    evaluation.needs_verify |= not launched or (instance_id != member.instance_id and number > 1)
    if instance_id != member.instance_id:
        watch_rows.add(evaluation.connection, evaluation.id, instance_id, member.definition)
    member.note = None if launched else f"It took over execution {execution_id}, which had been launched already."
    member.own.runs += execution_id != member.execution_id
    member.instance_id, member.execution_id, member.own.needs_new_instance = instance_id, execution_id, False
    return evaluation.rules.move(member, MemberState.RUNNING)


def _launch(evaluation: ReadOnlyEvaluation, execution: LockedExecution, member: MemberRecord) -> tuple[int, bool]:
    """Return the id of the member's execution, and whether it was launched here rather than adopted."""
    job, params = evaluation.environment.user_code.for_launch(member)
    if member.instance_id is not None:
        params = _as_before(evaluation, member, job.params, params)
    member.params.converted = {
        name: value for name, value in params.values.items() if member.params.values.get(name, ...) != value
    }
    request = Launch(
        job.name,
        job.graph,
        params,
        key=_key(evaluation, execution, member, job.graph, params),
        runner=execution.runner,
        trace_context=execution.trace_context,
    )
    try:
        # These refusals come before anything is written that would have to be rolled back.
        return launching.launch(execution.tx, request), True
    except (AlreadyRunning, AlreadyComplete) as refusal:
        if refusal.execution_id is None:
            raise MemberError(f"Its instance is over, and how it ended has been purged. {_BY_HAND}") from None
        _check_adoption(evaluation, member, params, refusal.execution_id)
        return refusal.execution_id, False


def _as_before(
    evaluation: ReadOnlyEvaluation, member: MemberRecord, model: ParamsModel, params: CheckedParams
) -> CheckedParams:
    """Give a rerun the identifying parameters of the first run, even if a default would now be another day."""
    kept = codec.loads(execution_rows.instance(evaluation.connection, member.instance_id or 0).params)
    differing = [
        name for name in kept if codec.canonical({"": kept[name]}) != codec.canonical({"": params.values.get(name)})
    ]
    # A restart may change the pipeline's non-identifying parameters. That is refused if the job's model says that one
    # of them identifies the job. A job with no model cannot say so, and gets the new value.
    changed = [
        name for name, field in evaluation.pipeline.params.fields.items() if not field.identifying and name in differing
    ]
    if changed and model.model is not None:
        name = changed[0]
        raise MemberError(
            redact(f"It began with {name}={kept[name]!r:.200}, which identifies it. Restart the pipeline with that.")
        )
    return CheckedParams(params.values | {name: kept[name] for name in differing if name not in changed}, kept)


def _check_adoption(
    evaluation: ReadOnlyEvaluation, member: MemberRecord, params: CheckedParams, execution_id: int
) -> None:
    """Raise MemberError unless an execution that somebody else launched can stand for the member's work."""
    found = execution_rows.find(evaluation.connection, execution_id)
    if found is None or found.instance_id == member.instance_id:
        return
    # Another run may have launched it since `_key` looked.
    _check_other_pipelines(evaluation, member, found.instance_id)
    if found.status == Status.ABANDONED:
        raise MemberError(f"Its instance was abandoned, as execution {execution_id}. {_BY_HAND}")
    if evaluation.plan[member.key]["shared"]:
        return
    if found.status == Status.COMPLETED and _is_same_in_every_run(evaluation, member, params):
        raise MemberError(
            f"It has completed already, as execution {execution_id}, perhaps for another run. {_TELL_APART}"
        )
    ended_at = partial(execution_rows.ended_at, evaluation.connection)
    if late := predecessors.late(evaluation.run, member, found.created_at, ended_at):
        raise MemberError(
            f"It was launched already, as execution {execution_id}, before {late!r} had finished. {_BY_HAND}"
        )


def _is_same_in_every_run(evaluation: ReadOnlyEvaluation, member: MemberRecord, params: CheckedParams) -> bool:
    """Whether the job gets the same identifying parameters in every run, although the runs themselves differ."""
    varies = any(
        each.params.submitted or each.key in evaluation.pipeline.code.derived for each in evaluation.run.path_to(member)
    )
    return (
        evaluation.has_identifying_params
        and not varies
        and params.identifying.keys().isdisjoint(codec.loads(evaluation.instance.params))
    )


def _key(
    evaluation: ReadOnlyEvaluation,
    execution: LockedExecution,
    member: MemberRecord,
    graph: Graph,
    params: CheckedParams,
) -> str:
    """The key of the instance that the member is to run as."""
    spec, new = evaluation.plan[member.key], NEW_PREFIX + uuid.uuid4().hex
    if member.instance_id is not None:
        return (
            new
            if member.own.needs_new_instance
            else execution_rows.instance(evaluation.connection, member.instance_id).params_key
        )
    if any(child.path in parent.dropped for parent, child in pairwise(evaluation.run.path_to(member))):
        return new
    if spec["shared"]:
        return instance_keys.find(execution.tx, member.definition, graph, params)
    # A job without identifying parameters would otherwise run on the first night only.
    if (
        spec["new"]
        or evaluation.instance.params_key.startswith(NEW_PREFIX)
        or (not params.identifying and evaluation.has_identifying_params)
    ):
        return new
    key = instance_keys.find(execution.tx, member.definition, graph, params)
    if (instance_id := execution_rows.find_instance(evaluation.connection, member.definition, key)) is not None:
        if evaluation.run.members.find("instance_id", instance_id):
            return new
        _check_other_pipelines(evaluation, member, instance_id)
    return key


def _check_other_pipelines(evaluation: ReadOnlyEvaluation, member: MemberRecord, instance_id: int) -> None:
    """Raise MemberError if the instance is a member of another run, and cannot be shared with it."""
    if evaluation.plan[member.key]["shared"] or instance_id == member.instance_id:
        return
    others = [name for held, name in member_rows.holding(evaluation.connection, instance_id) if held != evaluation.id]
    if evaluation.pipeline.name in others:
        raise MemberError(
            f"Another run of this pipeline gave {member.definition!r} the same identifying parameters. {_TELL_APART}"
        )
    if others and evaluation.plan[member.key]["submits"]:
        raise MemberError(
            f"Its instance is a member of {others[0]!r}, which gets the children that it submits. Wait for that member "
            "with External, or give this one new=True."
        )
