"""Jobs and pipelines for real workers. They work in the current folder, and note what they do in a table."""

import os

import sqlalchemy as sa
from celery import Celery

from batch_celery import REPEAT, Batch, Tasklet
from batch_celery.pipelines import After, External, Member, Pipeline, Rerun, submit
from tests.support.cluster import QUICK
from tests.support.traps import pass_by

DONE = sa.Table("done", sa.MetaData(), sa.Column("what", sa.String(50)))


def build(url, broker_url, folder="."):
    app = Celery("night", broker=broker_url, set_as_current=False)
    app.conf.update(QUICK, batch_database_url=url)
    batch = Batch(app)

    def work(ctx):
        what = "-".join([ctx.job_name, *map(str, ctx.params.values())])
        pass_by(folder, what)
        ctx.connection.execute(DONE.insert().values(what=what))

    def fan_out(ctx):
        # The first call commits its submissions, and the second makes them again.
        for part in (1, 2):
            submit(k, {"part": part})
        if ctx.state.setdefault("calls", 0) == 0:
            ctx.state["calls"] = 1
            return REPEAT
        pass_by(folder, "submitted")
        return None

    def asked(upstream, params):
        pass_by(folder, "in-an-evaluation")
        return True

    a, b, c, k = (batch.job(name, Tasklet("work", work, transferable=True)) for name in "ABCK")
    g = batch.job("G", Tasklet("fan_out", fan_out, transferable=True))
    Pipeline(batch, "report", [Member(c, after=[External(a, same="day"), External(b, same="day", when=asked)])])
    Pipeline(batch, "pair", [a, b, Member(c, after=[a, b])])
    Pipeline(batch, "once", [Member(batch.job("N", Tasklet("work", work)), triggers=[Rerun(limit=3)])])
    Pipeline(batch, "fan", [Member(g, submits=[k]), Member(c, after=After(g))])
    return batch


if "NIGHT_DATABASE" in os.environ:
    batch = build(os.environ["NIGHT_DATABASE"], os.environ["NIGHT_BROKER"])
    app = batch.app
