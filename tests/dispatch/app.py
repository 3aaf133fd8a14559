"""The app that the dispatch tests run on real workers. It keeps a journal of Celery's signals in its folder."""

import json
import os
from pathlib import Path

from celery import Celery, current_task, signals

from batch_celery import Batch, Flow, Partitioned, Tasklet, current_step
from tests.support import traps
from tests.support.waiting import wait_until


def note(folder, *entry):
    with open(Path(folder) / "journal", "a") as journal:
        journal.write(json.dumps(entry) + "\n")


def journal(folder):
    path = Path(folder) / "journal"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def nothing(ctx):
    pass


def hold(ctx):
    note(".", "holding", os.getpid(), current_step().attempt)
    wait_until(Path("go").exists, 120, "the test to let go")


def hold_one(ctx):
    """Holds the first partition that had no message, whose task still carries another's id. It needs one slot."""
    request = current_task.request
    if ctx.attempt == 1 and request.id != request.correlation_id and not Path("go").exists():
        hold(ctx)


def use_sql(ctx):
    ctx.connection.exec_driver_sql("SELECT 1")


def numbered(ctx, grid_size):
    return {str(number): {} for number in range(ctx.params["n"])}


def boom(ctx):
    raise ValueError("boom")


def noted(ctx):
    note(".", "ran", ctx.step_name, ctx.partition_name)


def quick(count, prefix="s"):
    return [Tasklet(f"{prefix}{number}", nothing) for number in range(count)]


def make(broker, database_url):
    app = Celery("dispatch", broker=broker, set_as_current=False)
    app.conf.update(batch_database_url=database_url, batch_mode="database")
    batch = Batch(app)
    batch.job("sequence", Flow(*quick(30)))
    batch.job("fan", Partitioned(Tasklet("part", nothing), numbered))
    batch.job("broker_fan", Partitioned(Tasklet("part", nothing, handler="broker"), numbered))
    batch.job("broker_fan_with_sql", Partitioned(Tasklet("part", use_sql, handler="broker"), numbered))
    batch.job("broker_held", Partitioned(Tasklet("part", hold_one, handler="broker", transferable=True), numbered))
    batch.job("noted_steps", Flow(*(Tasklet(f"s{number}", noted) for number in range(12))))
    batch.job("noted_parts", Partitioned(Tasklet("part", noted), lambda ctx, _: {str(n): {} for n in range(12)}))
    batch.job("shards", Partitioned(Tasklet("shard", boom), lambda ctx, _: {"postgresql://app:hunter2@db/one": {}}))
    batch.job("held", Flow(*quick(5), Tasklet("hold", hold, transferable=True), Tasklet("last", nothing)))
    batch.job("limited", Flow(*quick(5), Tasklet("hold", hold, time_limit=1)))
    batch.job("failing", Flow(*quick(5), Tasklet("boom", boom)))
    batch.job("elsewhere", Flow(*quick(3), Tasklet("far", nothing, queue="far")))
    again = Tasklet("again", lambda ctx: None if Path("go").exists() else "AGAIN")
    batch.job("endless", Flow(again).on(again, {"AGAIN": again, "COMPLETED": Tasklet("last", nothing)}))

    @app.task(name="own", shared=False)
    def own():
        Path("go").touch()

    return batch


if "TEST_BROKER" in os.environ:
    app = make(os.environ["TEST_BROKER"], os.environ["TEST_DATABASE"]).app

    app.conf.worker_pool_start_method = os.environ.get("TEST_START_METHOD", "fork")

    @signals.task_prerun.connect
    def before(task_id, task, **_):
        note(".", "prerun", task_id, task.request.shadow)

    @signals.task_postrun.connect
    def after(task_id, task, state, **_):
        note(".", "postrun", task_id, state)
        traps.pass_by(".", f"after {task.request.shadow}")
