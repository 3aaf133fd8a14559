"""Jobs that tell a test where they are, and wait for it, through files in the working directory."""

import sys
import time
from pathlib import Path

import sqlalchemy as sa

from batch_celery import Chunk, Flow, JobStep, tasklet
from batch_celery.items import CsvReader, TableWriter
from batch_celery.pipelines import Pipeline
from tests.cli.shop import app, batch

print("The jobs are being imported.")
if "worker" in sys.argv and Path("no-worker").exists():
    raise RuntimeError("this worker cannot start")


@app.task(name="note")
def note(name):
    Path(name).touch()


@tasklet(transactional=False)
def create(ctx):
    sa.Table("numbers", sa.MetaData(), sa.Column("n", sa.Integer)).create(ctx.connection, checkfirst=True)


def count_up(ctx):
    """Endless until the file `finish` exists, and then up to the next full thousand."""
    number = 0
    while number % 1000 or not number or not Path("finish").exists():
        if number == 50:
            Path("midway").touch()
        if not Path("finish").exists():
            time.sleep(0.02)
        yield {"n": number}
        number += 1


@tasklet
def hold(ctx):
    Path("midway").touch()
    while not Path("finish").exists():
        time.sleep(0.02)


@tasklet(queue="mail")
def send(ctx):
    note.delay("sent-by-step")


load = Chunk("load", reader=count_up, resume="count", writer=TableWriter("numbers"), size=10, transferable=True)
batch.job("count", Flow(create, load))
Pipeline(batch, "night", [batch.job("hold", hold)])
batch.job("parent", JobStep("child", batch.job("send", send)))


@tasklet
def post(ctx):
    Path("finish").stat()


batch.job("post", Flow(Chunk("load", reader=CsvReader("in.csv"), writer=lambda items, ctx: None), post))
