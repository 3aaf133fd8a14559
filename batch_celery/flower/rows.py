"""The lines and bars of a timeline."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from batch_celery.flower import theme
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.model.status import Status
from batch_celery.queries.timeline import TimelineEntry
from batch_celery.repository.schema import Phase

_IDLE: Mapping[str | None, str] = {Phase.READY: "QUEUED", Phase.SLEEPING: "WAITING", Phase.HELD: "HELD"}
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
    cluster: Mapping[str, Node]
    median: float | None = None
    """The median duration of its step's completed partitions."""
    plan: dict[Status, int] = field(default_factory=dict)
    partitions: list["Row"] = field(default_factory=list)
    hidden: int = 0
    """Partitions that are not listed."""
    time_left: timedelta | None = None

    @property
    def has_lost_owner(self) -> bool:
        """Its row says that it runs, since no live worker has recovered it yet."""
        owner = self.cluster.get(self.span.node_id or "")
        return self.span.phase == Phase.RUNNING and (owner is None or owner.status is NodeStatus.UNREACHABLE)

    @property
    def state(self) -> str:
        """Its status, unless that would say that it is being worked on while it is not."""
        if self.has_lost_owner:
            return "LOST"
        if self.span.partition_name is not None and self.span.phase == Phase.WAITING:
            return "QUEUED"
        return _IDLE.get(self.span.phase, self.span.status)

    @property
    def claim_ended_at(self) -> datetime:
        if self.has_lost_owner and (owner := self.cluster.get(self.span.node_id or "")) is not None:
            return max(owner.heartbeat_at, self.span.claimed_at or owner.heartbeat_at)
        return self.span.ended_at or self.axis.end

    @property
    def is_claim_current(self) -> bool:
        """Whether its latest claim still runs, or is the one that ended it."""
        span = self.span
        is_over = span.phase in _IDLE or any(earlier.attempt == span.attempt for earlier in span.attempts)
        return span.claimed_at is not None and not is_over

    @property
    def seconds(self) -> float | None:
        start, end = self.span.started_at, self.span.ended_at or self.axis.end
        return None if start is None else max(0.0, (end - start).total_seconds())

    @property
    def rate(self) -> float | None:
        return self.span.counts.read / self.seconds if self.seconds and self.span.counts.read else None

    @property
    def slowness(self) -> float | None:
        """How many times the median it has taken, if that makes it slow. Lost attempts do not count."""
        span, median = self.span, self.median
        if span.partition_name is None or median is None or self.has_lost_owner:
            return None
        claims = [(each.started_at, each.ended_at) for each in span.attempts if each.outcome != "lost"]
        claims += [(span.claimed_at, self.claim_ended_at)] if span.claimed_at and self.is_claim_current else []
        seconds = sum((end - start).total_seconds() for start, end in claims)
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
        elif span.claimed_at and self.is_claim_current:
            title = f"Attempt {span.attempt} on {span.node_name}"
            style = "lost" if self.has_lost_owner else f"{span.status} slow" if self.slowness else span.status
            yield self.axis.bar(span.claimed_at, self.claim_ended_at, style, title)
