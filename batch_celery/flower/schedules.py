"""Gathers what the pages of schedules show. The stored schedule counts, since Flower's code may be older."""

from collections.abc import Container
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple, Protocol, cast

from batch_celery.api.batch import BaseBatch
from batch_celery.api.schedule import Schedule
from batch_celery.cluster import nodes
from batch_celery.errors import NotFound
from batch_celery.queries import history_entries
from batch_celery.schedules import days, reports
from batch_celery.schedules.backfill import Backfill, BackfillProgress
from batch_celery.schedules.control import Schedules
from batch_celery.schedules.days import Day
from batch_celery.schedules.reports import ScheduleReport
from batch_celery.schedules.store import cursors
from batch_celery.schedules.store.cursors import Cursor

DAYS = 14
_BACKFILLS = 10
_HISTORY = 50

SIGNS = {
    "gap": ("✕", "failed, stopped or skipped"),
    "overdue": ("!", "due, and not launched"),
    "running": ("►", "running"),
    "completed": ("✓", "completed"),
    "coming": ("…", "still to come"),
    "unrecorded": ("○", "no run on record"),
}
"""The first of these that a day has gives it its sign."""


class Cell(NamedTuple):
    date: date
    kind: str
    sign: str
    figure: str
    title: str

    @classmethod
    def of(cls, day: Day) -> "Cell":
        counts = dict(
            zip(SIGNS, (day.gaps, day.overdue, day.running, day.completed, day.coming, day.unrecorded), strict=True)
        )
        if not (present := {kind: count for kind, count in counts.items() if count}):
            return cls(day.date, "free", "", "", f"{day.date}: nothing is due")
        (kind, count), total = next(iter(present.items())), sum(present.values())
        figure = "" if total == 1 else str(total) if count == total else f"{count}/{total}"
        title = ", ".join(f"{count:,} {SIGNS[kind][1]}" for kind, count in present.items())
        return cls(day.date, kind, SIGNS[kind][0], figure, f"{day.date}: {title}")


class Stored(NamedTuple):
    """A schedule as the workers have registered it."""

    cursor: Cursor
    own: Schedule | None
    """Flower's copy, if that is the same version."""
    now: datetime

    @property
    def skip(self) -> Container[date]:
        return () if self.own is None else self.own.skip


class Row(NamedTuple):
    report: ScheduleReport
    cells: list[Cell]
    can_backfill: bool


class _Batch(Protocol):
    """`Batch` itself lies in a layer above this one."""

    schedules: Schedules


def control(batch: BaseBatch) -> Schedules:
    return cast(_Batch, batch).schedules


def stored(batch: BaseBatch, job_name: str | None = None) -> list[Stored]:
    with batch.repository.read() as connection:
        now, found = control(batch).extension.clock.now(connection), cursors.find(connection, job_name)
    own = {(job.name, name): each for job in batch.jobs.values() for name, each in job.schedules.items()}
    copies = (own.get((cursor.job_name, cursor.name)) for cursor in found)
    return [
        Stored(cursor, copy if copy is not None and cursor.is_version(copy) else None, now)
        for cursor, copy in zip(found, copies, strict=True)
    ]


def find(batch: BaseBatch, job_name: str, name: str) -> Stored:
    for each in stored(batch, job_name):
        if each.cursor.name == name:
            return each
    raise NotFound(f"Job {job_name[:200]!r} has no schedule {name[:200]!r}. One begins when a worker starts with it.")


def report(batch: BaseBatch, schedule: Stored) -> ScheduleReport:
    workers = nodes.current(batch.repository)
    with batch.repository.read() as connection:
        return reports.report(connection, schedule.cursor, schedule.own, schedule.now, workers)


def grid(batch: BaseBatch, until: date | None) -> dict[str, Any]:
    known = stored(batch)
    found = _dates(batch, until)
    rows = [_row(batch, each, found["dates"]) for each in known if each.cursor.is_live]
    keys = {(each.cursor.job_name, each.cursor.name) for each in known}
    unregistered = [(job.name, name) for job in batch.jobs.values() for name in job.schedules]
    backfills = _backfills(batch, None, None)
    return found | {"rows": rows, "unregistered": sorted(set(unregistered) - keys), "backfills": backfills}


def one(batch: BaseBatch, job_name: str, name: str, until: date | None, day: date | None) -> dict[str, Any]:
    schedule, found = find(batch, job_name, name), _dates(batch, until)
    row = _row(batch, schedule, found["dates"])
    runs, others = row.report.gaps, []
    if day is not None:
        runs = [run for run in reports.due_runs(batch.repository, job_name, day, day) if run.schedule == name]
        others = list(days.without_run(schedule.cursor, day, runs, schedule.skip, schedule.now))
    times = [(run.due, run.status, run) for run in runs] + [(due, kind, None) for due, kind in others]
    return found | {
        "rows": [row],
        "day": day,
        # On a day of many runs, the few that did not complete must not be on the tenth page.
        "times": sorted(times, key=lambda each: (each[1] in ("COMPLETED", "coming"), each[0].timestamp())),
        "backfills": _backfills(batch, job_name, name),
        "history": history_entries.of_job(batch.repository, job_name, _HISTORY, without_runs=True),
    }


def backfill(batch: BaseBatch, backfill_id: int) -> dict[str, Any]:
    handle = Backfill(batch, backfill_id)
    progress = handle.progress
    entries = history_entries.of_job(batch.repository, progress.job_name, 1000, without_runs=True)
    runs = sorted(handle.runs, key=lambda run: run.status == "COMPLETED")
    return {
        "progress": progress,
        "can_stop": can_stop(batch, backfill_id),
        "times": [(run.due, run.status, run) for run in runs],
        "obstacles": handle.waiting_for if progress.status.is_running else [],
        "history": [
            each for each in entries if "backfill" in each.action and str(each.detail).split(":")[0] == str(backfill_id)
        ],
    }


def can_stop(batch: BaseBatch, backfill_id: int) -> bool:
    with batch.repository.read() as connection:
        cursor = cursors.get(connection, backfill_id)
    return cursor is not None and cursor.is_live


def _dates(batch: BaseBatch, until: date | None) -> dict[str, Any]:
    with batch.repository.read() as connection:
        today = control(batch).extension.clock.now(connection).astimezone(batch.settings.timezone).date()
    # Tomorrow is shown too, since it is already today in some schedules' zones.
    last, span = until or today + timedelta(days=1), timedelta(days=DAYS)
    dates = [last - timedelta(days=back) for back in reversed(range(DAYS))]
    return {"today": today, "dates": dates, "until": until, "earlier": last - span, "later": last + span}


def _row(batch: BaseBatch, schedule: Stored, dates: list[date]) -> Row:
    cursor = schedule.cursor
    runs = reports.due_runs(batch.repository, cursor.job_name, dates[0], dates[-1])
    own = (run for run in runs if run.schedule == cursor.name)
    cells = [Cell.of(day) for day in days.summarise(cursor, dates, own, schedule.skip, schedule.now)]
    return Row(report(batch, schedule), cells, cursor.is_live and cursor.rules.computes_params)


def _backfills(batch: BaseBatch, job_name: str | None, name: str | None) -> list[BackfillProgress]:
    """Those that go on, and the latest of the others."""
    with batch.repository.read() as connection:
        found = [each for each in cursors.find(connection, job_name, backfills=True) if name in (None, each.name)]
    found.sort(key=lambda each: (each.is_live, each.id), reverse=True)
    shown = found[: max(_BACKFILLS, sum(each.is_live for each in found))]
    return [Backfill(batch, each.id).progress for each in shown]
