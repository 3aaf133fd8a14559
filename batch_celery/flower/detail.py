"""Gathers all that the page of one execution shows, so that rendering it runs no SQL."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

from batch_celery.api.batch import BaseBatch
from batch_celery.errors import NotFound
from batch_celery.flower import flow, theme
from batch_celery.model.results import Failure
from batch_celery.model.status import Status
from batch_celery.pipelines.definition.plan import is_pipeline
from batch_celery.queries import timeline
from batch_celery.queries.timeline import TimelineEntry
from batch_celery.repository.columns import clock

_STEPS = 100
_PARTITIONS = 20
_EXPANDED_STEPS = 5
_SKIPS = 10
_SLOW_FACTOR = 2.0
_SLOW_MARGIN = 1.0
"""A partition is slow if it takes over twice the median and over a second more. A smaller gap is noise."""


class Bar(NamedTuple):
    """One claim of a unit. Positions are in per cent of the axis."""

    left: float
    width: float
    style: str
    title: str


class Axis(NamedTuple):
    start: datetime
    end: datetime

    @property
    def seconds(self) -> float:
        return max((self.end - self.start).total_seconds(), 0.001)

    def bar(self, start: datetime, end: datetime, style: str, title: str) -> Bar:
        left, right = (min(100, max(0, 100 * (at - self.start).total_seconds() / self.seconds)) for at in (start, end))
        took = theme.duration((end - start).total_seconds())
        return Bar(round(left, 2), round(right - left, 2), style, f"{title}, {took}")


@dataclass
class Row:
    """A line of the timeline."""

    span: TimelineEntry
    axis: Axis
    median: float | None = None
    """The median duration of its step's completed partitions."""
    plan: dict[Status, int] = field(default_factory=dict)
    partitions: list["Row"] = field(default_factory=list)
    hidden: int = 0
    """Partitions that are not listed."""

    @property
    def seconds(self) -> float | None:
        start, end = self.span.started_at, self.span.ended_at or self.axis.end
        return None if start is None else max(0.0, (end - start).total_seconds())

    @property
    def rate(self) -> float | None:
        return self.span.counts.read / self.seconds if self.seconds and self.span.counts.read else None

    @property
    def slowness(self) -> float | None:
        """How many times the median it has taken, if that makes it slow."""
        seconds, median = self.seconds, self.median
        if self.span.partition_name is None or seconds is None or median is None:
            return None
        return seconds / max(median, 0.001) if seconds > max(_SLOW_FACTOR * median, median + _SLOW_MARGIN) else None

    @property
    def bars(self) -> Iterator[Bar]:
        span = self.span
        for earlier in span.attempts:
            title = f"Attempt {earlier.attempt} on {earlier.node_name}: {earlier.outcome} ({earlier.reason})"
            yield self.axis.bar(earlier.started_at, earlier.ended_at, earlier.outcome, title)
        if span.kind in ("partitioned", "flow", "job"):  # These wait for other work, with no owner.
            if span.started_at:
                yield self.axis.bar(span.started_at, span.ended_at or self.axis.end, span.status, span.status)
        elif span.claimed_at and all(earlier.attempt != span.attempt for earlier in span.attempts):
            title = f"Attempt {span.attempt} on {span.node_name}"
            style = f"{span.status} slow" if self.slowness else span.status
            yield self.axis.bar(span.claimed_at, span.ended_at or self.axis.end, style, title)


def execution(batch: BaseBatch, execution_id: int) -> dict[str, Any]:
    handle = batch.execution(execution_id)
    record, graph, every_step = handle.record, handle.graph, handle.steps
    steps = {step.id: step for step in every_step[-_STEPS:]}
    with batch.repository.read() as connection:
        now = clock(connection)
        axis = Axis(record.started_at or record.created_at, record.ended_at or now)
        rows = [Row(span, axis) for span in timeline.steps(connection, record, list(steps))]
        partitioned = [row for row in rows if row.span.kind == "partitioned"]
        # Steps that need attention are expanded first, and then the latest.
        partitioned.sort(key=lambda row: (row.span.status == Status.COMPLETED, -row.span.id))
        for place, row in enumerate(partitioned):
            step = steps[row.span.id]
            row.span, row.plan = replace(row.span, counts=step.counts, progress=step.progress), step.partition_statuses
            count, row.median = timeline.partition_summary(connection, record, step.id)
            spans = timeline.partitions(connection, record, step.id, _PARTITIONS) if place < _EXPANDED_STEPS else []
            if len(spans) == count:  # When all of them fit, they keep their places as they run.
                spans.sort(key=lambda span: span.id)
            row.partitions, row.hidden = [Row(span, axis, row.median) for span in spans], count - len(spans)
        latest = timeline.latest_steps(connection, record)
        counts, earlier = timeline.totals(connection, record)
        siblings = timeline.siblings(connection, record)
        skips = timeline.skipped(connection, record, 0, _SKIPS) if counts.skipped or earlier.skipped else []

    actions = []
    if record.status in (Status.STARTING, Status.STARTED):
        actions = ["stop"]
    elif record.status in (Status.FAILED, Status.STOPPED) and record.number + 1 not in siblings:
        actions = ["restart", "abandon"] if graph["restartable"] else ["abandon"]
    spans = [each.span for row in rows for each in (row, *row.partitions)]
    return {
        "record": record,
        "is_pipeline": is_pipeline(graph),
        "now": now,
        "axis": axis,
        "rows": rows,
        "earlier_steps": len(every_step) - len(steps),
        "drawing": flow.draw(graph, latest, record.id),
        "counts": counts,
        "earlier": earlier,
        "previous_id": siblings.get(record.number - 1),
        "next_id": siblings.get(record.number + 1),
        "obstacles": handle.waiting_for if record.status.is_running else [],
        "errors": _errors([record.error, *(span.error for span in spans), *handle.listener_errors]),
        "takeovers": [(span, each) for span in spans for each in span.attempts if each.outcome == "lost"][-_SKIPS:],
        "skips": skips,
        "actions": actions,
    }


def partitions(batch: BaseBatch, execution_id: int, step_id: int, offset: int, limit: int) -> dict[str, Any]:
    record = batch.execution(execution_id).record
    with batch.repository.read() as connection:
        step = next(
            (span for span in timeline.steps(connection, record, [step_id]) if span.kind == "partitioned"), None
        )
        if step is None:
            raise NotFound(f"Execution {execution_id} has no partitioned step with the id {step_id}.")
        now = clock(connection)
        axis = Axis(step.started_at or now, step.ended_at or now)
        count, median = timeline.partition_summary(connection, record, step_id)
        spans = timeline.partitions(connection, record, step_id, limit, offset)
    return {
        "record": record,
        "step": step,
        "axis": axis,
        "count": count,
        "median": median,
        "rows": [Row(span, axis, median) for span in spans],
        "errors": _errors([span.error for span in spans]),
    }


def _errors(failures: list[Failure | None]) -> list[Failure]:
    """A partition's failure is also its step's and its job's, and is listed once."""
    return list(dict.fromkeys(filter(None, failures)))
