"""Jobs for real workers. Each takes a `folder`, where its steps and the test leave files for one another."""

import os

import sqlalchemy as sa
from celery import Celery

from batch_celery import (
    REPEAT,
    Batch,
    Chunk,
    Flow,
    FlowStep,
    JobStep,
    Listener,
    Partitioned,
    Retry,
    Skip,
    Split,
    Tasklet,
    current_step,
)
from tests.support.waiting import wait_until

ROWS = sa.Table(
    "live_rows",
    sa.MetaData(),
    sa.Column("folder", sa.String(200)),
    sa.Column("source", sa.String(50)),
    sa.Column("item", sa.Integer),
)


def source(ctx):
    return ctx.partition_name or ctx.step_name


def arrive(ctx):
    (ctx.params.folder / f"at-{source(ctx)}").touch()


def gate(ctx):
    arrive(ctx)
    wait_until((ctx.params.folder / "go").exists, what="the gate to open")


def insert(items, ctx):
    ctx.connection.execute(
        ROWS.insert(), [{"folder": str(ctx.params.folder), "source": source(ctx), "item": n} for n in items]
    )


def mark(name, **options):
    return Tasklet(name, lambda ctx: insert([1], ctx), **options)


def numbers(name, writer=insert, **options):
    return Chunk(name, lambda ctx: range(1, 10), writer, size=3, resume="count", **options)


def gated(name):
    """Waits in the middle of its second chunk."""
    return numbers(name, processor=lambda item: (item == 5 and gate(current_step())) or item)


def named(*names):
    return lambda ctx, grid_size: {name: {} for name in names}


def write_then_wait(items, ctx):
    insert(items, ctx)
    if 5 in items:
        gate(ctx)


def write_once_open(items, ctx):
    if not (ctx.params.folder / "go").exists():
        arrive(ctx)
        raise OSError
    insert(items, ctx)


def until_open(ctx):
    arrive(ctx)
    wait_until(lambda: (ctx.params.folder / "go").exists() or ctx.stopping, what="the gate to open, or a stop")
    return insert([1], ctx) if (ctx.params.folder / "go").exists() else None


def spin(ctx):
    arrive(ctx)
    return insert([1], ctx) if (ctx.params.folder / "go").exists() else REPEAT


def meet(ctx):
    """Completes only if three of them run at the same time."""
    arrive(ctx)
    wait_until(lambda: len(list(ctx.params.folder.glob("at-*"))) == 3, what="the others")
    ctx.state["pid"] = os.getpid()


def meet_then_fail(item):
    if item == 1:
        meet(current_step())
        raise ValueError
    return item


class Ends(Listener):
    def after_job(self, ctx, outcome):
        (ctx.params.folder / f"ended-{outcome.status}").touch()


def define(batch):
    last = mark("last")
    batch.job("branches", Split(*(Tasklet(name, meet) for name in "abc")))
    batch.job("partitions", Partitioned(Tasklet("work", meet), named(*"abc")))
    racing = numbers("load", processor=meet_then_fail, skip=Skip(ValueError, total_limit=2))
    batch.job("allowance", Partitioned(racing, named(*"abc")))

    batch.job("chunk", Flow(numbers("a", write_then_wait), last), listeners=[Ends()])
    batch.job("backoff", Flow(numbers("a", write_once_open, retry=Retry(OSError, backoff=3600)), last))
    batch.job("polite", Flow(Tasklet("a", until_open), last))
    batch.job("repeating", Flow(Tasklet("a", spin), last))
    batch.job("final", Tasklet("a", gate))
    batch.job("split", Flow(Split(gated("a"), FlowStep("inner", Flow(gated("b"), mark("after")))), last))
    batch.job("partitioned", Flow(Partitioned(gated("load"), named(*"abcde")), last))
    middle = batch.job("middle", JobStep("run", batch.job("leaf", Flow(gated("a"), mark("after")))))
    batch.job("parent", Flow(Split(JobStep("run", middle), gated("b")), last))

    for handler in (None, "broker", "database"):
        batch.job(
            f"by-{handler}", Flow(mark("a", handler=handler), Partitioned(mark("b"), named(*"xy"), handler=handler))
        )


app = Celery("live", set_as_current=False)
define(Batch(app))
