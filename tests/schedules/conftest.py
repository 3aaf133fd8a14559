from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from batch_celery import Tasklet, signals
from batch_celery.testing.clock import SetClock


class Nights:
    """A job that notes each day that it closes, and a clock. What is due runs in this process."""

    def __init__(self, batch, clock):
        self.batch, self.schedules, self.clock = batch, batch.schedules, clock
        self.closed, self.failing = [], set()
        self.job = batch.job("close", Tasklet("close", self._close))

    def _close(self, ctx):
        day = str(ctx.params.get("day", "any"))[5:]
        if day in self.failing:
            raise ValueError("The file is missing.")
        self.closed.append(day)

    def schedule(self, when="0 23 * * *", **options):
        options = {"params": lambda due: {"day": due.date()}, "timezone": "Europe/Berlin"} | options
        return self.job.schedule(when, **options)

    def at(self, text, *, here=True):
        self.clock.set(datetime.fromisoformat(f"2026-{text}").replace(tzinfo=ZoneInfo("Europe/Berlin")), here=here)

    def deploy(self, *when, **options):
        self.job.schedules.clear()
        return self.schedule(*when, **options)

    @property
    def report(self):
        return self.schedules.report("close")[0]

    @property
    def statuses(self):
        return {f"{run.due:%m-%d}": run.status for run in self.schedules.runs("close")}


def nights_of(batch, folder):
    clock = SetClock(batch, folder)
    with clock.enforced():
        yield Nights(batch, clock)


@pytest.fixture
def late():
    heard = []

    def receive(due, execution, **_):
        heard.append((f"{due:%m-%d}", execution and str(execution.status)))

    signals.job_late.connect(receive)
    yield heard
    signals.job_late.disconnect(receive)


@pytest.fixture
def nights(sqlite_batch, tmp_path):
    yield from nights_of(sqlite_batch, tmp_path)


@pytest.fixture
def nights_everywhere(batch, tmp_path):
    yield from nights_of(batch, tmp_path)
