"""The jobs that the crash tests and the soak run. They write numbers to a table with no key, so a repeat shows."""

import os
import signal
import threading
import time
from pathlib import Path

import sqlalchemy as sa
from celery import Celery

import batch_celery
from batch_celery import (
    REPEAT,
    Batch,
    Chunk,
    Flow,
    JobStep,
    Limit,
    Partition,
    Partitioned,
    Rate,
    Skip,
    Split,
    Tasklet,
    current_step,
    fail,
)
from batch_celery.items import TableWriter
from batch_celery.pipelines import Member, Pipeline
from tests.support import payments, traps

CHUNK = 10
RATE = Rate("psp", 40)
AT_ONCE = 2

metadata = sa.MetaData()
numbers = sa.Table("numbers", metadata, sa.Column("run", sa.String(20), index=True), sa.Column("n", sa.Integer))
notes = sa.Table("notes", metadata, sa.Column("run", sa.String(20)), sa.Column("note", sa.String(200)))
tally = sa.Table("tally", metadata, sa.Column("id", sa.Integer, primary_key=True), sa.Column("total", sa.Integer))

_thread = threading.local()


def on_commit(_):
    """Passes the places that `at_commits` named, one just before each commit of this thread."""
    if places := getattr(_thread, "places", None):
        traps.pass_by(*places.pop(0))


def at_commits(ctx, name):
    """With `database=`, the first commit is the data's and the second is the repository's."""
    folder = ctx.params["folder"]
    _thread.places = [(folder, f"first commit of {name}"), (folder, f"second commit of {name}")]


def read(ctx):
    return range(ctx.partition.get("first", 0), ctx.partition.get("stop", ctx.params.get("rows", 100)))


def process(number):
    params = current_step().params
    time.sleep(params.get("pause", 0))
    if number % CHUNK == 0:
        traps.pass_by(params["folder"], f"process {number}")
    if number == params.get("fatal") and not Path(params["folder"], "mended").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if number in params.get("bad", ()):
        raise ValueError(number)
    return number


def add_to_tally(ctx, count):
    """One row, so that every writer needs the same lock."""
    if ctx.params.get("tally"):
        ctx.connection.execute(tally.update().values(total=tally.c.total + count))


def write(items, ctx):
    ctx.connection.execute(numbers.insert(), [{"run": ctx.params["run"], "n": number} for number in items])
    add_to_tally(ctx, len(items))
    time.sleep(ctx.params.get("pause", 0) * 3)
    if ctx.params.get("keys"):  # an effect outside the transaction
        with Path(ctx.params["folder"], "keys").open("a") as file:
            print(items[0], ctx.idempotency_key, file=file)
    traps.pass_by(ctx.params["folder"], f"write {items[0]}")
    at_commits(ctx, items[0])


def note(ctx):
    name = ctx.partition_name or ctx.step_name
    traps.pass_by(ctx.params["folder"], f"before {name}")
    ctx.connection.execute(notes.insert().values(run=ctx.params["run"], note=name))
    add_to_tally(ctx, 1)
    ctx.job_state.update({} if ctx.partition_name else {name: sorted(ctx.job_state)})
    traps.pass_by(ctx.params["folder"], name)
    at_commits(ctx, name)


def note_in_turn(ctx):
    """Like `note`, but leaves `job_state` alone, as parallel branches had better."""
    ctx.connection.execute(notes.insert().values(run=ctx.params["run"], note=ctx.step_name))
    time.sleep(ctx.params.get("pause", 0) * 3)


def count_up(ctx):
    number = ctx.state.get("next", 0)
    write([process(number)], ctx)
    ctx.state["next"] = number + 1
    return REPEAT if number + 1 < ctx.params.get("rows", 100) else None


def patient(ctx):
    """Works until it is told to stop, on its first attempt."""
    traps.pass_by(ctx.params["folder"], "patient")
    while ctx.attempt == 1 and not ctx.stopping:
        time.sleep(0.02)
    if not ctx.stopping:
        note(ctx)


def split(ctx, grid_size):
    traps.pass_by(ctx.params["folder"], "plan")
    at_commits(ctx, "plan")
    ctx.state.update(grid_size=grid_size, nodes={node.name: node.slots for node in ctx.nodes})
    rows, count = ctx.params.get("rows", 100), ctx.params.get("partitions", grid_size)
    movable = ctx.params.get("movable", {})
    bounds = [{"first": rows * index // count, "stop": rows * (index + 1) // count} for index in range(count)]
    return {f"p{index}": Partition(values, movable.get(f"p{index}")) for index, values in enumerate(bounds)}


def add_up(ctx, partitions):
    traps.pass_by(ctx.params["folder"], "aggregate")
    ctx.job_state["written"] = sum(partition.totals.written for partition in partitions)
    return "COMPLETED AND ADDED UP"


def build(conf, options, without=()):
    """`options` go to every step, apart from a `placement`, which is the name of one and its arguments."""
    app = Celery("cluster", set_as_current=False)
    app.conf.update(conf)
    batch, options = Batch(app), dict(options)
    name, *arguments = options.pop("placement", [None])
    placement = name and (getattr(batch_celery, name)(*arguments) if arguments else getattr(batch_celery, name))

    def load(name="load", **own):
        return Chunk(
            name, reader=read, processor=process, writer=write, size=CHUNK, **{"resume": "count"} | options | own
        )

    def step(name, function=note, **own):
        return Tasklet(name, function, **options | own)

    first = step("a")
    flows = {
        "load": load(),
        "picky": load(skip=Skip(ValueError, limit=2), all_or_nothing=True),
        "from_start": load(resume="start"),
        "note": first,
        "count": step("count", count_up),
        "patient": step("patient", patient),
        "abc": Flow(*(step(name) for name in "abc" if name not in without)),
        "routed": Flow(first).on(first, {"COMPLETED": step("b"), "FAILED": step("c")}),
        "handled": Flow(first).on(first, {"COMPLETED": step("b"), "*": fail(after=step("alert"))}),
        "spread": Flow(Partitioned(load(), split, placement=placement, aggregate=add_up), step("after")),
        "fan": Flow(Partitioned(step("fan"), split, placement=placement), step("after")),
        "fans": Flow(*(Partitioned(step(f"fan{number}"), split) for number in range(20))),
    }
    for name, flow in flows.items():
        if name not in without:
            batch.job(name, flow)

    for kind, data in {"near": None, "far": conf.get("far_database")}.items():
        for safety, transferable in {"movable": True, "fixed": False}.items():
            if "far_database" in conf:
                own = {"database": data, "transferable": transferable}
                child = batch.job(f"child-{kind}-{safety}", step("child", note_in_turn, **own))
                branches = Split(step("left", note_in_turn, **own), JobStep("right", child, transferable=transferable))
                spread = Partitioned(load(**own), split, placement=placement, aggregate=add_up)
                batch.job(f"{kind}-{safety}", Flow(step("a", **own), spread, branches, step("z", **own)))

    if "far_database" in conf:
        for kind, data in {"near": None, "far": conf["far_database"]}.items():
            charge = payments.charging(read, rate=RATE, writer=TableWriter(numbers), database=data)
            batch.job(f"{kind}-charges", Partitioned(charge, split))
        batch.job("limited", load(transferable=True), limits=[Limit(1, per="customer"), Limit(AT_ONCE)])

    if conf.get("urgent"):
        batch.job("urgent", step("a", priority=9))
    if conf.get("pipeline"):
        members = [batch.jobs[name] for name in conf["pipeline"]]
        Pipeline(batch, "nightly", [members[0], *(Member(job, after=members[0]) for job in members[1:])])

    @app.task(name="own", shared=False)
    def own_task(folder, name):
        traps.pass_by(folder, name)

    @app.task(name="nap", shared=False)
    def nap(seconds):
        time.sleep(seconds)

    return batch
