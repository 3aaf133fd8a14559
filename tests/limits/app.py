"""The jobs that the tests of limits run on real workers. They keep a journal in the workers' folder."""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from celery import Celery

from batch_celery import Batch, Flow, Limit, Partitioned, Tasklet, Wait
from tests.support.waiting import wait_until


@dataclass
class Import:
    customer: int
    number: int


def note(*entry):
    with open("journal", "a") as file:
        file.write(json.dumps(entry) + "\n")


def journal(folder):
    path = Path(folder) / "journal"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def load(ctx):
    note("load", ctx.execution_id, os.getpgid(0))
    time.sleep(0.03)


def part(ctx):
    note("part", ctx.execution_id, int(ctx.partition_name))
    time.sleep(ctx.params.get("pause", 0))


def gated(ctx):
    """Partition 1 steps aside once, partition 2 fails until it is mended, and partition 3 dies once."""
    number = int(ctx.partition_name)
    note("gated", number)
    wait_until(Path("go").exists, what="the test to let go")
    if number == 1 and not ctx.state.get("waited"):
        ctx.state["waited"] = True
        return Wait(0.1)
    if number == 2 and not Path("mended").exists():
        raise ValueError("not mended")
    if number == 3 and ctx.attempt == 1:
        os._exit(1)
    return None


def plan(ctx, _):
    return {str(number): {} for number in range(ctx.params["n"])}


def make(conf):
    app = Celery("limits", set_as_current=False)
    app.conf.update(conf)
    batch = Batch(app)
    steps = Flow(*(Tasklet(name, load, transferable=True) for name in ("load", "check")))
    batch.job("import", steps, params=Import, limits=[Limit(1, per="customer"), Limit(3)])
    batch.job("large", Partitioned(Tasklet("part", part), plan))
    batch.job("small", Flow(*(Tasklet(name, lambda ctx: None) for name in "abc")))
    batch.job("naps", Tasklet("nap", lambda ctx: Wait(0.01) if ctx.attempt < 3 else None))
    batch.job("gated", Partitioned(Tasklet("gated", gated, transferable=True), plan, max_parallel=2))
    return batch


if "LIMITS_CONF" in os.environ:
    batch = make(json.loads(os.environ["LIMITS_CONF"]))
    app = batch.app

if __name__ == "__main__":
    for customer, number in json.loads(sys.argv[1]):
        began = time.time()
        note("launch", batch.launch("import", {"customer": customer, "number": number}).id, [began, time.time()])
