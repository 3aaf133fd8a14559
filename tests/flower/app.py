import os
import time
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

from celery import Celery

from batch_celery import Batch, Chunk, Flow, NotIdentifying, Partitioned, Skip, tasklet
from batch_celery.model.item_protocols import Reader
from batch_celery.pipelines import Member, Pipeline, Rerun

app = Celery("watched", broker=os.environ.get("CELERY_BROKER_URL", "batch://"))
batch = Batch(app)

ITEMS = 100_000


class Numbers(Reader):
    """Trickles until there is a file named `hurry`."""

    def open(self, ctx, checkpoint):
        self.last = checkpoint or 0

    def read(self):
        if self.last % 1000 == 0 and not Path("hurry").exists():
            time.sleep(0.4)
        if self.last == ITEMS:
            return None
        self.last += 1
        return self.last

    def checkpoint(self):
        return self.last

    def progress(self):
        return self.last / ITEMS


@tasklet
def prepare(ctx):
    pass


@tasklet
def explode(ctx):
    raise ZeroDivisionError(ctx.params.get("message", "no sums today"))


@dataclass
class Day:
    day: date
    skip_bad: Annotated[bool, NotIdentifying] = False


@tasklet
def settle(ctx):
    if not ctx.params.skip_bad:
        raise ValueError("A row is bad. Restart with skip_bad=true.")


def check(item):
    if item == 3:
        raise ValueError("three is odd")
    return item


def discard(items, ctx):
    pass


load = Chunk(
    "load",
    reader=lambda ctx: range(10),
    resume="count",
    processor=check,
    writer=discard,
    skip=Skip(ValueError, limit=5),
)
batch.job("trickle", Flow(prepare, Chunk("count", reader=Numbers(), writer=discard, size=1000, transferable=True)))
batch.job("split", Partitioned(load, partitioner=lambda ctx, grid_size: {"north": {}, "south": {}}))
batch.job("settle", settle, params=Day)
broken = batch.job("broken", Flow(prepare, explode))
Pipeline(
    batch,
    "night",
    [
        Member(broken, triggers=[Rerun(on="FAILED", limit=1, delay=3600)]),
        Member(batch.job("report", prepare), after=broken),
    ],
)
