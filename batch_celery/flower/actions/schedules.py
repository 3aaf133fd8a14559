"""Pausing and resuming a schedule, and beginning and stopping a backfill."""

from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import partial

from batch_celery.api.schedule import DEFAULT_NAME
from batch_celery.errors import InvalidAction, InvalidParameters
from batch_celery.flower import schedules, theme
from batch_celery.flower.actions.action import Action
from batch_celery.flower.actions.forms import Field, Form, Values
from batch_celery.model import times
from batch_celery.model.status import Status
from batch_celery.queries import history_entries
from batch_celery.queries.history_entries import HistoryEntry
from batch_celery.schedules import backfill, reports
from batch_celery.schedules.backfill import MAX_RUNS, Backfill
from batch_celery.schedules.store import runs
from batch_celery.schedules.store.cursors import State

_LISTED = 62
"""How many of a backfill's due times its form lists: two months of nights."""


class _ScheduleAction(Action):
    tab = "Schedules"

    def read(self) -> None:
        self.job, self.name = (self.get_query_argument(each, "", strip=False) for each in ("job", "name"))
        self.schedule = schedules.find(self.batch, self.job, self.name)
        self.cursor = self.schedule.cursor
        if not self.cursor.is_live:
            raise InvalidAction(f"{self.cursor} has been removed.")
        self.title = self.job if self.name == DEFAULT_NAME else f"{self.job} ({self.name})"
        self.back = self.link("schedules", "one", job=self.job, name=self.name)

    def history(self) -> list[HistoryEntry]:
        return history_entries.of_job(self.batch.repository, self.job, 1, without_runs=True)


class Pause(_ScheduleAction):
    def form(self, *path: str) -> Form:
        self.read()
        if self.cursor.state is State.PAUSED:
            raise InvalidAction(f"{self.cursor} is paused already.")
        text = "It launches nothing until it is resumed. A run that has begun goes on, and deadlines still count."
        return Form(f"Pause the schedule of {self.title}", "Pause", self.back, [text], history=self.history())

    def perform(self, values: Values, *path: str) -> str:
        schedules.control(self.batch).pause(self.job, name=self.name)
        return self.back


class Resume(_ScheduleAction):
    def form(self, *path: str) -> Form:
        self.read()
        if self.cursor.state is not State.PAUSED:
            raise InvalidAction(f"{self.cursor} is not paused.")
        missed = schedules.report(self.batch, self.schedule).missed
        text = f"Runs that it has missed, and will make up now: {missed:,}." if missed else "It has missed nothing."
        skip = Field("skip_missed", "Skip the missed times", "checkbox", help="They become gaps, for a backfill.")
        title, fields = f"Resume the schedule of {self.title}", [skip] if missed else []
        return Form(title, "Resume", self.back, [text], fields=fields, history=self.history(), state=str(bool(missed)))

    def perform(self, values: Values, *path: str) -> str:
        schedules.control(self.batch).resume(self.job, name=self.name, skip_missed=bool(values.get("skip_missed")))
        return self.back


class BeginBackfill(_ScheduleAction):
    """The range is in the query, so the form can show what it will run."""

    def form(self, *path: str) -> Form:
        self.read()
        since, until = self.get_query_argument("from", ""), self.get_query_argument("to", "")
        parallel, again = self.get_query_argument("parallel", "") or "1", bool(self.get_query_argument("again", ""))
        if not (parallel.isascii() and parallel.isdecimal() and len(parallel) < 10):
            raise InvalidParameters(f"How many run at once must be a whole number, but is {parallel[:50]!r}.")
        self.source = backfill.Source(self.job, self.name, self.cursor.rules, self.schedule.skip)
        self.rules, dues = backfill.plan(
            self.source, since, until, self.schedule.now, parallel=int(parallel), again=again
        )
        known = reports.due_runs(self.batch.repository, self.job, dues[0], dues[-1])
        statuses = {run.due.timestamp(): run.status for run in known if run.schedule == self.name}
        fates = {due: _fate(statuses.get(due.timestamp()), again) for due in dues}
        counts = ", ".join(f"{count:,} {fate}" for fate, count in Counter(fates.values()).items())
        explanation = [
            f"Due times: {counts}. They run {'in order' if int(parallel) == 1 else f'{parallel} at a time'}.",
            "A time that someone has launched by hand is listed as one to launch, but that run counts for it.",
        ]
        if self.schedule.own is None:
            explanation.append(
                "Flower lacks the workers' code for this schedule. They work out each run's parameters, and leave "
                "out any holidays among these times."
            )
        if dues[_LISTED:]:
            explanation.append(f"The first {_LISTED} are listed. The last is {self._shown(dues[-1])}.")
        warnings = ["Runs that have completed repeat all of their work."] * again
        warnings += [f"This is a backfill of {len(dues):,} runs."] * (len(dues) > MAX_RUNS)
        return Form(
            f"Backfill {self.title}",
            "Begin the backfill",
            self.back,
            explanation,
            [(self._shown(due), f"{fates[due]}{self._params(due)}") for due in dues[:_LISTED]],
            warning=" ".join(warnings),
            history=self.history(),
            state=self.rules.dump(),
        )

    def perform(self, values: Values, *path: str) -> str:
        begin = partial(backfill.begin, source=self.source, rules=self.rules)
        return self.link("backfills", self.batch.repository.transact_for_caller(begin))

    def _shown(self, due: datetime) -> str:
        local = self.cursor.rules.timetable.local(due)
        return f"{local:%a} {times.show(local, local.tzinfo or self.capp.timezone)}"

    def _params(self, due: datetime) -> str:
        if (own := self.schedule.own) is not None and callable(own.params):
            with suppress(Exception):  # It may need what only a worker has. The backfill reports a real fault.
                values = own.job.params.check(own.params(own.timetable.local(due))).identifying
                return f", with {theme.pairs(values)}"
        return ""


class StopBackfill(Action):
    tab = "Schedules"

    def form(self, *path: str) -> Form:
        progress = Backfill(self.batch, int(path[0])).progress
        if not schedules.can_stop(self.batch, progress.id):
            raise InvalidAction(f"Backfill {progress.id} launches nothing more, so there is nothing to stop.")
        text = "It launches nothing more. The runs that have begun go on. Another backfill can do the rest."
        title = f"Stop backfill {progress.id} of {progress.job_name}"
        return Form(title, "Stop", self.link("backfills", progress.id), [text])

    def perform(self, values: Values, *path: str) -> str:
        return self.link("backfills", Backfill(self.batch, int(path[0])).stop().id)


def _fate(status: str | None, again: bool) -> str:
    """What a backfill does with a due time."""
    if status in (Status.COMPLETED, Status.ABANDONED):
        return f"to {'run again' if again else 'pass over'} ({str(status).lower()})"
    if status in runs.UNFINISHED:
        return f"to restart ({status.lower()})"
    return "to wait for (running)" if status == runs.RUNNING else "to launch"
