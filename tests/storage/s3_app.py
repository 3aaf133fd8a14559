"""A job that loads an object into a table and exports the table as one object. It has traps in both steps."""

import json
import os

import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch, Chunk, Flow, Param, Partitioned, current_step
from batch_celery.items import CsvReader, CsvWriter, SqlReader, TableWriter
from batch_celery.items.files.writing.target import Target
from tests.support import traps
from tests.support.cluster import QUICK

payments = sa.Table(
    "payments",
    sa.MetaData(),
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("memo", sa.Text),
)


def pass_traps(row):
    if row["id"] % 500 == 0 and (ctx := current_step()).params.trap_at == row["id"]:
        traps.pass_by(ctx.params.traps, ctx.step_name)
    return row


def build(url, options):
    app = Celery("s3", broker="batch://", set_as_current=False)
    app.conf.update(batch_database_url=url, **QUICK)
    reader = CsvReader(Param("source"), {"id": int, "memo": str}, storage_options=options)
    writer = CsvWriter(Param("target"), merge=True, storage_options=options)
    shared = {"processor": pass_traps, "transferable": True}
    load = Chunk("load", reader=reader, writer=TableWriter(payments), **shared)
    export = Chunk("export", reader=SqlReader(sa.select(payments)), writer=writer, **shared)
    batch = Batch(app)
    batch.job("copy", Flow(Partitioned(load, grid_size=4), Partitioned(export, grid_size=4)))
    return batch


if "S3_APP" in os.environ:
    url, options, probe = json.loads(os.environ["S3_APP"])
    app = build(url, options).app
    read_part = Target.read_part

    def read_part_and_wait(self, *arguments):
        yield from read_part(self, *arguments)
        if arguments[0].endswith("3"):
            traps.pass_by(self._ctx.params.traps, "merge")

    Target.read_part = read_part_and_wait

    # An app may use its bucket as it is imported. fsspec's thread then runs in the parent of the pool.
    import fsspec

    fsspec.filesystem("s3", **options).exists(probe)
