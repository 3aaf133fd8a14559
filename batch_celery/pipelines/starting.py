"""Launching a member's job, and choosing the instance that it runs as.

By default that is the instance which a launch by hand with the same parameters would meet, so the work is done once,
whoever starts it. A member takes over such an instance if it is running, has failed or has completed, unless
that would pass work over.
"""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING

from batch_celery.engine import instance_keys, launching
from batch_celery.engine.launching import NEW_PREFIX, Launch
from batch_celery.errors import AlreadyComplete, AlreadyRunning, LaunchRefused
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.params import CheckedParams, ParamsModel
from batch_celery.model.status import Status
from batch_celery.model.text import redact
from batch_celery.pipelines import predecessors
from batch_celery.pipelines.ledger import MemberState, Node
from batch_celery.pipelines.store import evaluation_units, member_rows
from batch_celery.pipelines.world import Fault

if TYPE_CHECKING:
    from batch_celery.pipelines.turn import Turn

_TELL_APART = (
    "Give the job a parameter that tells the runs apart, or the member new=True (run it each time) or shared=True "
    "(once)."
)
_BY_HAND = (
    "If the work is still needed, run the job by hand as a new instance, which repeats all that it has done. "
    "Then set this member's state."
)


def start(turn: Turn, node: Node) -> None:
    try:
        execution_id, launched = _launch(turn, node)
    except (Fault, LaunchRefused) as error:
        return turn.rules.fail(node, f"Its job could not be launched. {error}")
    instance_id, number = evaluation_units.instance_of(turn.connection, execution_id)
    # An instance that existed before the watch may be ending at this moment, or have ended long ago.
    turn.verifies |= not launched or (instance_id != node.instance_id and number > 1)
    if instance_id != node.instance_id:
        member_rows.watch(turn.connection, turn.id, instance_id, node.definition)
    node.note = None if launched else f"It took over execution {execution_id}, which had been launched already."
    node.runs += execution_id != node.execution_id
    node.instance_id, node.execution_id, node.afresh = instance_id, execution_id, False
    return turn.rules.move(node, MemberState.RUNNING)


def _launch(turn: Turn, node: Node) -> tuple[int, bool]:
    job, params = turn.world.calls.for_launch(node)
    if node.instance_id is not None:
        params = _as_before(turn, node, job.params, params)
    node.typed = {name: value for name, value in params.values.items() if node.params.get(name, ...) != value}
    request = Launch(job.name, job.graph, params, key=_key(turn, node, job.graph, params), runner=turn.execution.runner)
    try:
        # These refusals come before anything is written that would have to be rolled back.
        return launching.launch(turn.tx, request), True
    except (AlreadyRunning, AlreadyComplete) as refusal:
        if refusal.execution_id is None:
            raise Fault(f"Its instance is over, and how it ended has been purged. {_BY_HAND}") from None
        _check_takeover(turn, node, params, refusal.execution_id)
        return refusal.execution_id, False


def _as_before(turn: Turn, node: Node, model: ParamsModel, params: CheckedParams) -> CheckedParams:
    """A rerun is for the day of the first run, whatever a default or a function would give by now."""
    kept = codec.loads(evaluation_units.instance(turn.connection, node.instance_id or 0).params)
    differing = [
        name for name in kept if codec.canonical({"": kept[name]}) != codec.canonical({"": params.values.get(name)})
    ]
    # A restart may change these. A job with no model takes them all, and cannot say that they do not identify it.
    changed = [
        name for name, field in turn.pipeline.params.fields.items() if not field.identifying and name in differing
    ]
    if changed and model.model is not None:
        name = changed[0]
        raise Fault(
            redact(f"It began with {name}={kept[name]!r:.200}, which identifies it. Restart the pipeline with that.")
        )
    return CheckedParams(params.values | {name: kept[name] for name in differing if name not in changed}, kept)


def _check_takeover(turn: Turn, node: Node, params: CheckedParams, execution_id: int) -> None:
    found = evaluation_units.find_execution(turn.connection, execution_id)
    if found is None or found.instance_id == node.instance_id:
        return
    # Another run may have launched it since `_key` looked.
    _check_holders(turn, node, found.instance_id)
    if found.status == Status.ABANDONED:
        raise Fault(f"Its instance was abandoned, as execution {execution_id}. {_BY_HAND}")
    if turn.plan[node.key]["shared"]:
        return
    if found.status == Status.COMPLETED and _is_alike_every_night(turn, node, params):
        raise Fault(f"It has completed already, as execution {execution_id}, perhaps for another run. {_TELL_APART}")
    if late := predecessors.late(turn, node, found.created_at):
        raise Fault(f"It was launched already, as execution {execution_id}, before {late!r} had finished. {_BY_HAND}")


def _is_alike_every_night(turn: Turn, node: Node, params: CheckedParams) -> bool:
    """Whether nothing that identifies this run of the pipeline can have reached the job."""
    varies = any(each.given or each.key in turn.pipeline.code.derived for each in turn.ledger.lineage(node))
    return turn.identified and not varies and params.identifying.keys().isdisjoint(codec.loads(turn.instance.params))


def _key(turn: Turn, node: Node, graph: Graph, params: CheckedParams) -> str:
    spec, new = turn.plan[node.key], NEW_PREFIX + uuid.uuid4().hex
    if node.instance_id is not None:
        return new if node.afresh else str(evaluation_units.instance(turn.connection, node.instance_id).params_key)
    if spec["shared"]:
        return instance_keys.find(turn.tx, node.definition, graph, params)
    # A job without identifying parameters would otherwise run on the first night only.
    if spec["new"] or turn.instance.params_key.startswith(NEW_PREFIX) or (not params.identifying and turn.identified):
        return new
    key = instance_keys.find(turn.tx, node.definition, graph, params)
    if (instance_id := evaluation_units.find_instance(turn.connection, node.definition, key)) is not None:
        if turn.ledger.nodes.find("instance_id", instance_id):
            return new
        _check_holders(turn, node, instance_id)
    return key


def _check_holders(turn: Turn, node: Node, instance_id: int) -> None:
    if turn.plan[node.key]["shared"] or instance_id == node.instance_id:
        return
    others = [name for held, name in member_rows.holding(turn.connection, instance_id) if held != turn.id]
    if turn.pipeline.name in others:
        raise Fault(
            f"Another run of this pipeline gave {node.definition!r} the same identifying parameters. {_TELL_APART}"
        )
    if others and turn.plan[node.key]["submits"]:
        raise Fault(
            f"Its instance is a member of {others[0]!r}, which gets the children that it submits. Wait for that member "
            "with External, or give this one new=True."
        )
