"""An app as a user would have it, for real workers and beat."""

import itertools
import os
from dataclasses import dataclass
from datetime import date, timedelta

import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch, Param, task_step, tasklet
from tests.steps.ledger import Entry

app = Celery("shop", set_as_current=False)
batch = Batch(app)
days = (date(2026, 1, 1) + timedelta(n) for n in itertools.count())


@dataclass
class Day:
    day: date
    copies: int = 1

    def __post_init__(self):
        if self.copies < 1:
            raise ValueError("copies must be at least 1")


@tasklet
def note_day(ctx):
    ctx.job_state["day"] = ctx.params.day


@tasklet
def count_entries(ctx):
    ctx.job_state["entries"] = ctx.connection.scalar(sa.select(sa.func.count()).select_from(Entry))


@app.task(name="double", shared=False)
def double(number):
    return number * 2


@app.task(name="note", shared=False)
def note(value, name):
    with open(f"{name}.part", "w") as file:
        file.write(str(value))
    os.replace(f"{name}.part", name)


batch.job("count", count_entries)
batch.job("report", note_day, params=Day)
batch.job("doubling", task_step(double, [Param("number")]))
tick = batch.job("tick", count_entries)
daily = batch.job("daily", note_day, params=Day)

app.add_periodic_task(0.2, tick.s(new=True))
app.add_periodic_task(0.2, daily.s(lambda: {"day": next(days)}))
