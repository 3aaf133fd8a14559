"""The jobs that the workers of these tests run."""

import os
import threading

from celery import Celery

from batch_celery import Batch, ForEach, Partitioned, Rate
from batch_celery.items import TableWriter
from tests.support import payments
from tests.support.cluster import QUICK


def numbers(ctx):
    return range(ctx.partition.get("first", 0), ctx.params["rows"], ctx.partition.get("step", 1))


def thirds(ctx, grid_size):
    return {f"p{first}": {"first": first, "step": 3} for first in range(3)}


def hang_once(number, ctx):
    if number == 1 and ctx.execution_id == ctx.params["hangs_in"]:
        threading.Event().wait()
    return payments.charge(number, ctx)


async def nothing(number, ctx):
    pass


def build(url):
    app = Celery("calls", broker="batch://", set_as_current=False)
    app.conf.update(QUICK, batch_database_url=url, batch_max_takeovers=100)
    batch, writer = Batch(app), TableWriter("numbers")
    batch.job("spread", Partitioned(payments.charging(numbers, writer=writer, rate=Rate("psp", 20)), thirds))
    batch.job("plain", payments.charging(numbers, writer=writer, rate=Rate("quick", 40)))
    options = {"resume": "count", "concurrency": 3}
    batch.job("hangs", ForEach("charge", numbers, hang_once, writer=writer, soft_time_limit=2, **options))
    batch.job("async", ForEach("charge", numbers, nothing, **options))
    return batch


if "CALLS_DATABASE" in os.environ:
    app = build(os.environ["CALLS_DATABASE"]).app
