"""Launching a member's job, and choosing the instance that it runs as.

By default that is the instance which a launch by hand with the same parameters would meet, so the work is done once,
whoever starts it. A member takes over such an instance if it is running, has failed or has completed.
"""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING

from batch_celery.errors import AlreadyComplete, AlreadyRunning, LaunchRefused
from batch_celery.model.params import CheckedParams
from batch_celery.model.results import describe
from batch_celery.pipelines.compiler import taken_by
from batch_celery.pipelines.ledger import MemberState, Node
from batch_celery.pipelines.surroundings import DEPLOY
from batch_celery.pipelines.world import Fault
from batch_celery.repository import launching, members, rounds
from batch_celery.repository.launching import NEW_PREFIX, Launch

if TYPE_CHECKING:
    from batch_celery.pipelines.turn import Turn


def start(turn: Turn, node: Node) -> None:
    try:
        execution_id, launched = _launch(turn, node)
    except (Fault, LaunchRefused) as error:
        return turn.rules.fail(node, f"Its job could not be launched. {error}")
    instance_id, number = rounds.instance_of(turn.connection, execution_id)
    # An instance that existed before the watch may be ending at this moment, or have ended long ago.
    turn.verifies |= not launched or (instance_id != node.instance_id and number > 1)
    if instance_id != node.instance_id:
        members.watch(turn.connection, turn.id, instance_id, node.definition)
    node.note = None if launched else f"It took over execution {execution_id}, which had been launched already."
    node.runs += execution_id != node.execution_id
    node.instance_id, node.execution_id, node.afresh = instance_id, execution_id, False
    return turn.rules.move(node, MemberState.RUNNING)


def _launch(turn: Turn, node: Node) -> tuple[int, bool]:
    if (job := turn.pipeline.code.jobs.get(node.key)) is None or job.name != node.definition:
        raise Fault(f"This process has no member {node.key!r} that runs {node.definition!r}. {DEPLOY}")
    try:
        params = job.params.check(taken_by(job.params, node.params))
    except Exception as error:
        raise Fault(describe(error)) from error
    request = Launch(job.name, job.graph, params, key=_key(turn, node, params), runner=turn.execution.runner)
    try:
        # These refusals come before anything is written that would have to be rolled back.
        return launching.launch(turn.change, request), True
    except (AlreadyRunning, AlreadyComplete) as refusal:
        if refusal.execution_id is None:
            raise
        # Another run may have launched it since `_key` looked.
        _check_holders(turn, node, rounds.instance_of(turn.connection, refusal.execution_id)[0])
        return refusal.execution_id, False


def _key(turn: Turn, node: Node, params: CheckedParams) -> str:
    spec, new = turn.plan[node.key], NEW_PREFIX + uuid.uuid4().hex
    if node.instance_id is not None:
        return new if node.afresh else str(rounds.instance(turn.connection, node.instance_id).params_key)
    if spec["shared"]:
        return params.key
    # A job without identifying parameters would otherwise run on the first night only.
    if spec["new"] or turn.instance.params_key.startswith(NEW_PREFIX) or (not params.identifying and turn.identified):
        return new
    if (instance_id := rounds.find_instance(turn.connection, node.definition, params.key)) is not None:
        if turn.ledger.nodes.find("instance_id", instance_id):
            return new
        _check_holders(turn, node, instance_id)
    return params.key


def _check_holders(turn: Turn, node: Node, instance_id: int) -> None:
    if turn.plan[node.key]["shared"] or instance_id == node.instance_id:
        return
    if any(
        name == turn.pipeline.name and held != turn.id for held, name in members.holding(turn.connection, instance_id)
    ):
        raise Fault(
            f"Another run of this pipeline gave {node.definition!r} the same identifying parameters. Give the job a "
            "parameter that tells the runs apart, or the member new=True (run it each time) or shared=True (once)."
        )
