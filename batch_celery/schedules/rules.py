"""The part of a schedule or a backfill that is stored, and what a change of it means."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from datetime import datetime

from batch_celery.api.schedule import Schedule
from batch_celery.api.timetable import INSTANT, Timetable
from batch_celery.model.stored import Format

_FORMAT = Format("schedule")


@dataclass(frozen=True)
class Range:
    """What makes a cursor a backfill."""

    after: datetime
    until: datetime
    parallel: int
    again: bool
    total: int = field(compare=False)


@dataclass(frozen=True)
class Rules:
    timetable: Timetable
    computes_params: bool
    after_previous: str | None
    deadline: float | None
    module: str = field(compare=False)
    range: Range | None = None

    @classmethod
    def of(cls, schedule: Schedule) -> Rules:
        computes = callable(schedule.params)
        return cls(schedule.timetable, computes, schedule.after_previous, schedule.deadline, schedule.module)

    def errand_name(self, schedule_name: str) -> str:
        """Only a worker whose code has the same times gets this errand. Its `params` are written for those times."""
        return f"schedule {_digest(schedule_name, self._times(), self.computes_params)}"

    def version(self, source: str) -> str:
        return _digest(self._times(), self.computes_params, self.after_previous, self.deadline, source)

    def _times(self) -> dict[str, object]:
        times = self.timetable
        return {"zone": times.zone, "cron": times.cron, "weekdays": times.weekdays, "seconds": times.seconds}

    def dump(self) -> str:
        document = self._times() | {
            "computes_params": self.computes_params,
            "after_previous": self.after_previous,
            "deadline": self.deadline,
            "module": self.module,
        }
        if (span := self.range) is not None:
            ends = {"after": span.after.isoformat(), "until": span.until.isoformat()}
            document["range"] = ends | {"parallel": span.parallel, "again": span.again, "total": span.total}
        return json.dumps(_FORMAT.stamp(document))

    @classmethod
    def load(cls, text: str) -> Rules:
        found = _FORMAT.open(json.loads(text))
        timetable = Timetable(found["zone"], found["cron"], found["weekdays"], found["seconds"])
        if (span := found.get("range")) is not None:
            ends = (datetime.fromisoformat(span["after"]), datetime.fromisoformat(span["until"]))
            span = Range(*ends, span["parallel"], span["again"], span["total"])
        return cls(
            timetable, found["computes_params"], found["after_previous"], found["deadline"], found["module"], span
        )


def position_after_change(new: Timetable, position: datetime, next_due: datetime | None, now: datetime) -> datetime:
    """Where a changed schedule goes on: from now, or from the first time that the old one has missed."""
    if next_due is None:
        return max(position, now)
    start = max(position, min(now, next_due - INSTANT))
    if any(new.between(start, new.end_of_day(next_due))):
        return start
    # Moving 23:00 to 22:00 at half past ten must not drop that day.
    earlier = new.latest(max(position, new.start_of(new.local(next_due).date()) - INSTANT), start)
    return start if earlier is None else earlier - INSTANT


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
