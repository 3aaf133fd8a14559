"""The app of the workers in `test_workers`. It logs each statement of the worker's main process."""

import json
import os
import time

import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch, Partitioned, Tasklet, Wait


def nap(ctx):
    times = ctx.state.setdefault("times", [])
    times.append(time.time())
    return Wait(float(ctx.params["seconds"]), reason="it is too early") if len(times) < 3 else None


def build(conf):
    app = Celery("waiting", set_as_current=False)
    app.conf.update(conf)
    batch = Batch(app)
    batch.job("nap", Tasklet("nap", nap))
    batch.job(
        "naps", Partitioned(Tasklet("nap", nap), lambda ctx, _: {f"p{n}": {} for n in range(ctx.params["count"])})
    )
    return batch


if "WAITING_CONF" in os.environ:
    app, main_process = build(json.loads(os.environ["WAITING_CONF"])).app, os.getpid()

    @sa.event.listens_for(sa.Engine, "before_cursor_execute")
    def log_statement(connection, cursor, statement, *_):
        if os.getpid() == main_process:
            with open("statements", "a") as file:
                print(" ".join(statement.split()), file=file)
