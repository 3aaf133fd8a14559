"""A worker that runs one step, which does nothing but ask whether it should stop."""

import time

from celery import Celery, signals

from batch_celery import Batch, tasklet

app = Celery("polling", broker="batch://")


@tasklet
def poll(ctx):
    told, until = 0, time.monotonic() + 3
    while time.monotonic() < until:
        told += ctx.stopping
    print(f"The step was told to stop {told} times.")


job = Batch(app).job("poll", poll)


@signals.worker_ready.connect
def launch(**_):
    job.launch()
