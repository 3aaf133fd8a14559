"""The jobs that version 0.1.0 leaves half done and this version finishes. Both versions import this module.

They work in the current folder, and write to a table with no key, so a repeat shows.
The recorder sets traps that hold a job, or fail it, at a given item. The tests set none.
"""

import os
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated

import sqlalchemy as sa
from celery import Celery

from batch_celery import (
    REPEAT,
    Batch,
    Chunk,
    Flow,
    JobStep,
    NotIdentifying,
    Partitioned,
    Skip,
    Split,
    Tasklet,
    current_step,
)
from batch_celery.items import CsvReader, CsvWriter, SqlReader
from batch_celery.pipelines import After, External, Member, Pipeline, Rerun, submit
from tests.support.traps import pass_by

ITEMS = 30
BAD_ITEMS = (3, 12, 22)
HOUR = 3600

metadata = sa.MetaData()
written = sa.Table("written", metadata, sa.Column("label", sa.String(50)), sa.Column("n", sa.Integer))
source = sa.Table(
    "source", metadata, sa.Column("n", sa.Integer, primary_key=True, autoincrement=False), sa.Column("due", sa.Date)
)


@dataclass
class Invoice:
    day: date
    cutoff: datetime
    amount: Decimal
    customer: str
    regions: list[str]
    rate: float = 0.5
    comment: Annotated[str, NotIdentifying] = ""


INVOICE = {
    "day": "2020-03-02",
    "cutoff": "2020-03-02T18:30:00+01:00",
    "amount": "19.90",
    "customer": "Zoë",
    "regions": ["north", "south"],
}


def label(ctx):
    """What a step's rows are written under. Its traps have the same name."""
    return " ".join([ctx.job_name, *(str(ctx.params[name]) for name in ("day", "part") if name in ctx.params)])


def read(ctx):
    return range(ctx.partition.get("first", 0), ctx.partition.get("stop", ITEMS))


def process(item):
    number = item if isinstance(item, int) else int(item["n"])
    pass_by(".", f"{label(current_step())} at {number}")
    return item


def refuse_bad_items(number):
    if process(number) in BAD_ITEMS:
        raise LookupError(f"no account for {number}")
    return number


def write(items, ctx):
    rows = [{"label": label(ctx), "n": item if isinstance(item, int) else item["n"]} for item in items]
    ctx.connection.execute(written.insert(), rows)
    ctx.state["sum"] = ctx.state.get("sum", Decimal(0)) + sum(row["n"] for row in rows)


def load(name="load", **options):
    usual = {"reader": read, "resume": "count", "processor": process, "writer": write, "transferable": True}
    return Chunk(name, size=5, **usual | options)


def mark(name, number=0, **options):
    """A step that writes one number."""

    def work(ctx):
        write([process(number)], ctx)
        ctx.job_state[name] = number

    return Tasklet(name, work, **{"transferable": True} | options)


def count_up(ctx):
    number = ctx.state.get("next", 0)
    write([process(number)], ctx)
    ctx.state["next"] = number + 1
    return REPEAT if number + 1 < ITEMS else None


def in_tens(ctx, grid_size):
    return {f"from{first}": {"first": first, "stop": first + 10} for first in range(0, ITEMS, 10)}


def add_up(ctx, partitions):
    ctx.job_state["sum"] = sum(each.state["sum"] for each in partitions)


def conclude(ctx):
    write([0], ctx)
    ctx.job_state["posted"] = date(2020, 3, 2)
    return "POSTED"


def define_jobs(batch, step_database):
    by_due_date = SqlReader(sa.select(source), key=["due", "n"])
    post = Tasklet("post", conclude, database=step_database)
    child = JobStep("child", batch.job("child", load()), transferable=True)
    flows = {
        "skipping": load(processor=refuse_bad_items, skip=Skip(LookupError, limit=len(BAD_ITEMS))),
        "partitioned": Partitioned(load(), in_tens, aggregate=add_up),
        "failed_partition": Partitioned(load(), in_tens, aggregate=add_up),
        # The migration must not take this for a pipeline.
        "ready": load("pipeline"),
        "transferable": load(),
        "fixed": load(transferable=False),
        "stopping": load(),
        "repeating": Tasklet("count", count_up, transferable=True),
        "split": Flow(mark("first", -1), Split(mark("quick", -2), load(), child), mark("last", -3)),
        "ahead": load(database=step_database),
        "concluded": Flow(post).on(post, {"POSTED": mark("after", 1)}),
        "csv": load(reader=CsvReader("input.csv"), resume=None, writer=CsvWriter("output.csv")),
        "sql": load(reader=by_due_date, resume=None),
    }
    for name, flow in flows.items():
        batch.job(name, flow)
    batch.job("invoice", mark("work"), params=Invoice)


def define_pipelines(batch, upgraded):
    def job(name):
        return batch.job(name, mark("work"))

    rates, post, report, audit, prices, stock, flaky, piece = map(
        job, ["rates", "post", "report", "audit", "prices", "stock", "flaky", "piece"]
    )
    skip = Skip(LookupError, limit=len(BAD_ITEMS), exit_code="COMPLETED WITH SKIPS")
    intake = batch.job("intake", load(processor=refuse_bad_items, skip=skip))
    again = Rerun(limit=5, when=lambda upstream, params: upgraded)
    members = [
        intake,
        Member(post, after=[intake, External(rates)], triggers=[again]),
        Member(report, after=After(intake, states="COMPLETED"), new=True),
    ]
    Pipeline(batch, "failed", members)
    Pipeline(batch, "grown", [*members, *([Member(job("mail"), after=post)] if upgraded else [])])
    for name, required in {"waiting": audit, "notified": prices, "evaluating": stock}.items():
        Pipeline(batch, name, [Member(report, after=External(required))])
    for name, delay in {"timer": HOUR, "later_timer": 100 * HOUR}.items():
        Pipeline(batch, name, [Member(flaky, triggers=[Rerun(limit=1, delay=delay)]), Member(report, after=flaky)])
    for name in ("unopened", "opening"):
        Pipeline(batch, name, [post, Member(report, after=post)])

    def fan_out(ctx):
        for part in (1, 2):
            submit(piece, {"part": part})

    scan = batch.job("scan", Tasklet("scan", fan_out))
    Pipeline(batch, "submitting", [Member(scan, submits=[piece]), Member(report, after=scan)])


def build(settings, *, upgraded):
    """`settings` are the environment variables that a worker gets."""
    app = Celery("upgrade", broker="batch://", set_as_current=False)
    app.conf.update(batch_database_url=settings["UPGRADE_REPOSITORY"], batch_poll_interval=0.05)
    batch = Batch(app)
    define_jobs(batch, settings["UPGRADE_STEP_DATABASE"])
    define_pipelines(batch, upgraded)
    return batch


if "UPGRADE_REPOSITORY" in os.environ:
    batch = build(os.environ, upgraded="UPGRADE_RECORDING" not in os.environ)
    app = batch.app
