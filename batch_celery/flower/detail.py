"""Gathers all that the page of one execution shows, so that rendering it runs no SQL."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from batch_celery.alerts import lateness
from batch_celery.api.batch import BaseBatch
from batch_celery.errors import NotFound
from batch_celery.flower import flow
from batch_celery.flower.rows import Axis, Row
from batch_celery.items.files.export.exporting import reason
from batch_celery.model.nodes import Node
from batch_celery.model.results import Counts, Failure
from batch_celery.model.status import Status
from batch_celery.model.step_executions import StepExecution
from batch_celery.pipelines.definition.plan import is_pipeline
from batch_celery.pipelines.store import memberships
from batch_celery.queries import mishaps, remarks, summaries, timeline
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.skip_search import SkipSearch
from batch_celery.queries.timeline import PartitionFilter
from batch_celery.repository.columns import clock

SKIP_CHARACTERS = 2_000
"""A list fetches more of a record than it shows, so that a password is recognised before the cut."""

_STEPS = 100
_PARTITIONS = 20
_EXPANDED_STEPS = 5
_LISTED = 10


def execution(batch: BaseBatch, execution_id: int) -> dict[str, Any]:
    handle, repository = batch.execution(execution_id), batch.repository
    record, graph, every_step = handle.record, handle.graph, handle.steps
    steps = {step.id: step for step in every_step[-_STEPS:]}
    with repository.read() as connection:
        spans = timeline.steps(connection, record, list(steps))
        by_step, earlier = timeline.totals(connection, record)
        now, cluster = clock(connection), _cluster(batch, record)
        axis = Axis(record.started_at or record.created_at, record.ended_at or now)
        rows = [Row(replace(span, counts=by_step.get(span.id, Counts())), axis, cluster) for span in spans]
        _add_partitions(connection, record, rows, steps)
        counts = sum((by_step | {row.span.id: row.span.counts for row in rows}).values(), Counts())
        latest, siblings = timeline.latest_steps(connection, record), timeline.siblings(connection, record)
        failed_partitions, failures = mishaps.partition_failures(connection, record, _PARTITIONS)
        takeover_count, takeovers = mishaps.takeovers(connection, record, _LISTED)
        search, pipelines = SkipSearch(record), memberships.of_instance(connection, record.instance_id)
        skip_ids = search.ids(connection, _LISTED) if counts.skipped or earlier.skipped else []
        skips = search.items(connection, skip_ids, SKIP_CHARACTERS) if skip_ids else {}
    for row in rows:
        row.time_left = steps[row.span.id].time_left

    actions = []
    if record.status in (Status.STARTING, Status.STARTED):
        actions = ["stop"]
    elif record.status in (Status.FAILED, Status.STOPPED) and record.number + 1 not in siblings:
        actions = ["restart", "abandon"] if graph["restartable"] else ["abandon"]
    errors = _errors([record.error, *(span.error for span in spans), *failures, *handle.listener_errors])
    return {
        "record": record,
        "params": summaries.telling_params(record, graph),
        "is_pipeline": is_pipeline(graph),
        "pipelines": pipelines,
        "deadline": lateness.of_instance(repository, record.instance_id),
        "now": now,
        "axis": axis,
        "rows": rows,
        "earlier_steps": len(every_step) - len(steps),
        "drawing": flow.draw(graph, latest, record.id, {row.span.step_name: row.state for row in rows}),
        "counts": counts,
        "earlier": earlier,
        "previous_id": siblings.get(record.number - 1),
        "next_id": siblings.get(record.number + 1),
        "obstacles": handle.waiting_for if record.status.is_running else [],
        "remarks": remarks.about(repository, record, batch.jobs),
        "history": handle.history,
        "errors": errors,
        "unlisted_errors": max(0, failed_partitions - sum(error.partition is not None for error in errors)),
        "takeover_count": takeover_count,
        "takeovers": takeovers,
        "skips": skips,
        "reason": reason,
        "actions": actions,
    }


def partitions(
    batch: BaseBatch, execution_id: int, step_id: int, chosen: PartitionFilter, offset: int, limit: int
) -> dict[str, Any]:
    record = batch.execution(execution_id).record
    with batch.repository.read() as connection:
        step = next(
            (span for span in timeline.steps(connection, record, [step_id]) if span.kind == "partitioned"), None
        )
        if step is None:
            raise NotFound(f"Execution {execution_id} has no partitioned step with the id {step_id}.")
        statuses = timeline.partition_statuses(connection, record, step_id, chosen.search)
        median = timeline.median_seconds(connection, record, step_id)
        spans = timeline.partitions(connection, record, step_id, limit, offset, chosen)
        now = clock(connection)
    axis, cluster = Axis(step.started_at or now, step.ended_at or now), _cluster(batch, record)
    errors = _errors([span.error for span in spans])
    return {
        "record": record,
        "step": step,
        "axis": axis,
        "statuses": statuses,
        "count": statuses[chosen.status] if chosen.status else statuses.total(),
        "median": median,
        "rows": [Row(span, axis, cluster, median) for span in spans],
        "errors": errors,
        "unlisted_errors": max(0, statuses[Status.FAILED] - len(errors)),
    }


def _cluster(batch: BaseBatch, record: ExecutionRecord) -> dict[str, Node]:
    return {node.id: node for node in batch.nodes()} if record.status.is_running else {}


def _add_partitions(
    connection: sa.Connection, record: ExecutionRecord, rows: list[Row], steps: Mapping[int, StepExecution]
) -> None:
    partitioned = [row for row in rows if row.span.kind == "partitioned"]
    # Steps that need attention are expanded first, and then the latest.
    partitioned.sort(key=lambda row: (row.span.status == Status.COMPLETED, -row.span.id))
    for place, row in enumerate(partitioned):
        step = steps[row.span.id]
        row.span, row.plan = replace(row.span, progress=step.progress), step.partition_statuses
        count = timeline.partition_statuses(connection, record, step.id).total()
        row.median = timeline.median_seconds(connection, record, step.id)
        spans = timeline.partitions(connection, record, step.id, _PARTITIONS) if place < _EXPANDED_STEPS else []
        if len(spans) == count:
            # When all of them fit, they keep their places as they run, and the step's line is their sum.
            spans.sort(key=lambda span: span.id)
            row.span = replace(row.span, counts=sum((span.counts for span in spans), Counts()))
        row.partitions, row.hidden = (
            [Row(span, row.axis, row.cluster, row.median) for span in spans],
            count - len(spans),
        )


def _errors(failures: list[Failure | None]) -> list[Failure]:
    """A partition's failure is also its step's and its job's, and is listed once."""
    return list(dict.fromkeys(filter(None, failures)))
