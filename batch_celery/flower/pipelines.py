"""Gathers what the pages of pipelines show."""

from collections.abc import Hashable, Sequence
from typing import Any

from batch_celery.api.batch import BaseBatch
from batch_celery.engine import definitions
from batch_celery.flower import flow
from batch_celery.flower.layout import Drawing, Edge, arrange
from batch_celery.model.status import Status
from batch_celery.pipelines import MemberExecution, MemberState, PipelineExecution
from batch_celery.pipelines.definition.plan import is_pipeline
from batch_celery.queries import statistics
from batch_celery.queries.execution_records import ExecutionRecord

_EXPLAINED_RUNS = 10
_DRAWN_MEMBERS = 60


def runs(batch: BaseBatch, before: int | None, limit: int) -> list[tuple[ExecutionRecord, list[str]]]:
    """The newest runs, each with what it waits for.

    Only the first few running ones are explained, because that reads all of a run's members.
    """
    graphs = [
        *((name, job.graph) for name, job in batch.jobs.items()),
        *definitions.all_registered(batch.repository).items(),
    ]
    names = {name for name, graph in graphs if is_pipeline(graph)}
    found = [batch.execution(each) for each in statistics.newest_executions(batch.repository, names, before, limit)]
    running = [PipelineExecution.of(each) for each in found if each.record.status.is_running][:_EXPLAINED_RUNS]
    waits = {run.id: run.waiting_for for run in running if run is not None}
    return [(each.record, waits.get(each.id, [])) for each in found]


def members(batch: BaseBatch, execution_id: int, obstacles: list[str], offset: int, limit: int) -> dict[str, Any]:
    run = PipelineExecution.of(batch.execution(execution_id))
    found = [] if run is None else [member for member in run.members if member.path]
    drawing = _draw(found, "") if 0 < len(found) <= _DRAWN_MEMBERS else None
    if len(found) > limit:
        found.sort(key=lambda member: member.state.is_closed)
    in_table = tuple(f" waits for {text.rstrip('.')}." for member in found for text in member.waiting_for)
    return {
        "obstacles": [text for text in obstacles if not text.endswith(in_table)],
        "members": [(member, _style(member)) for member in found[offset : offset + limit]],
        "count": len(found),
        "closed": sum(member.state.is_closed for member in found),
        "drawing": drawing,
    }


def _style(member: MemberExecution) -> str:
    if member.skipped or member.state in (MemberState.WAITING, MemberState.CANCELLED):
        return "idle"
    if member.exit_state == Status.FAILED and member.state is not MemberState.RUNNING:
        return Status.FAILED
    # A nested pipeline has no work of its own, so it is FINISHED all the while that its members run.
    return MemberState.RUNNING if member.kind == "pipeline" and member.state is MemberState.FINISHED else member.state


def _draw(everyone: Sequence[MemberExecution], parent: str) -> Drawing:
    """The children of one member. A dependency that reaches inside one of them is drawn to or from its frame."""
    boxes: dict[Hashable, Drawing] = {}
    top: dict[str | None, str] = {}
    for member in everyone:
        if member.parent in top:
            top[member.path] = top[member.parent]
        elif member.parent == parent:
            top[member.path] = member.path
            ended = member.state in (MemberState.FINAL, MemberState.FINISHED)
            note = member.exit_state if ended and member.exit_state else member.state
            name = member.path.removeprefix(f"{parent}/")
            if any(each.parent == member.path for each in everyone):
                heading = name if member.state is MemberState.FINISHED else f"{name}: {note}"
                boxes[member.path] = flow.frame(heading, [_draw(everyone, member.path)], _style(member))
            else:
                boxes[member.path] = flow.box(name, note, f"member {_style(member)}")
    edges = {
        Edge(top[dependency.required], top[member.path]): None
        for member in everyone
        for dependency in member.dependencies
        if dependency.declared_by == member.path and member.path in top and dependency.required in top
    }
    return arrange(boxes, [edge for edge in edges if edge.source != edge.target])
