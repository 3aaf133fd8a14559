"""Totals by account, from a partner's file and from another database, each into one file with a trailer."""

import os
from decimal import Decimal

import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch, Chunk, Param, Partitioned
from batch_celery.items import Control, CsvReader, FixedWidthWriter, FromTrailer, Grouped, MultiWriter, SqlReader
from tests.items.export_app import Killer
from tests.support.cluster import QUICK

entries = sa.Table(
    "entries",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("account", sa.Integer),
    sa.Column("amount", sa.Numeric(9, 2)),
)


def balance(group):
    return {"id": group.key, "amount": sum(entry["amount"] for entry in group)}


def step(name, reader):
    writer = FixedWidthWriter(
        f"{os.environ['STATEMENTS_FOLDER']}/{name}.txt",
        layouts={"H": {"step": (2, 6)}, "D": {"id": (2, 3), "amount": 7}, "T": {"count": (2, 3), "total": 7}},
        header=lambda ctx: {"step": ctx.step_name},
        trailer=lambda totals, ctx: {"count": totals.count, "total": totals.sums["amount"]},
        sums=["amount"],
        merge=True,
    )
    grouped, writers = Grouped(reader, by="account"), MultiWriter(writer, Killer())
    return Partitioned(
        Chunk(name, reader=grouped, processor=balance, writer=writers, size=1, transferable=True), grid_size=3
    )


def build(url, source_url):
    app = Celery("statements", broker="batch://", set_as_current=False)
    app.conf.update(QUICK, batch_database_url=url)
    control = Control(trailer="T", sums={"amount": FromTrailer(2)})
    batch = Batch(app)
    batch.job("file", step("file", CsvReader(Param("source"), {"account": int, "amount": Decimal}, control=control)))
    batch.job("table", step("table", SqlReader(sa.select(entries), database=source_url, page_size=4)))
    return batch


if "STATEMENTS_URL" in os.environ:
    app = build(os.environ["STATEMENTS_URL"], os.environ["STATEMENTS_SOURCE"]).app
