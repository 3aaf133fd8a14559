"""A close for real workers. `WHEN` in the environment chooses its schedule, as a release would."""

import os
from datetime import date, timedelta

import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch, Tasklet
from tests.support.cluster import QUICK
from tests.support.traps import pass_by

CLOSED = sa.Table("closed", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("day", sa.Text))
GOOD_FRIDAY = date(2026, 4, 3)
# The whole summer takes a while. Set this variable to run it too.
SUMMER = set() if "WHOLE_SUMMER" in os.environ else {date(2026, 4, 8) + timedelta(days) for days in range(198)}


def build(when, url=None):
    app = Celery("nights", broker="batch://", set_as_current=False)
    app.conf.update(QUICK, batch_database_url=url)
    batch = Batch(app)

    def close(ctx):
        pass_by(os.environ.get("TRAPS", "."), f"close {ctx.params.day}")
        ctx.connection.execute(CLOSED.insert().values(day=str(ctx.params.day)))

    def day(due):
        pass_by(os.environ.get("TRAPS", "."), f"params {due.date()}")
        return {"day": due.date()}

    job = batch.job("close", Tasklet("close", close, transferable=True))
    if when == "weekdays":
        options = {"timezone": "Europe/Berlin", "skip": {GOOD_FRIDAY, *SUMMER}, "after_previous": "completed"}
        job.schedule("0 23 * * 1-5", params=day, **options)
    elif when.isdigit():
        job.schedule(timedelta(seconds=int(when)), params=lambda due: {"day": int(due.timestamp())})
    elif when != "never":
        job.schedule(when, params=day)
    return batch


batch = build(os.environ.get("WHEN", "weekdays"))
app = batch.app
