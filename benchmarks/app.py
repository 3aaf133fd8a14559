"""Our side of each workload."""

import json
import os
import time
from datetime import date
from decimal import Decimal

import sqlalchemy as sa
from celery import Celery

from batch_celery import REPEAT, Batch, Chunk, Flow, Param, Partitioned, Rate, Tasklet
from batch_celery.items import CsvReader, CsvWriter, ExcelReader, SqlReader, TableWriter, XmlReader
from benchmarks.data import STEPS
from tests.support.payments import charging

ROW = {"id": int, "account": str, "amount": Decimal, "day": date, "memo": str}
PAYMENTS = sa.Table(
    "payments",
    sa.MetaData(),
    sa.Column("id", sa.BigInteger, primary_key=True),
    sa.Column("account", sa.Text),
    sa.Column("amount", sa.Numeric(12, 2)),
    sa.Column("day", sa.Date),
    sa.Column("memo", sa.Text),
)


def storage_options(ctx):
    return json.loads(os.environ["BENCH_STORAGE"])


def tidy_row(row):
    row["account"] = row["account"].upper()
    return row


def arrow_reader(ctx):
    # Imported late, so that the memory of a worker that never uses Arrow can be measured.
    import pyarrow as pa

    from batch_celery.items.arrow import ArrowCsvReader

    types = (pa.int64(), pa.string(), pa.decimal128(12, 2), pa.date32(), pa.string())
    return ArrowCsvReader(Param("path"), dict(zip(ROW, types, strict=True)))


def tidy_batch(rows):
    import pyarrow.compute as pc

    return rows.set_column(1, "account", pc.utf8_upper(rows["account"]))


def load(reader, processor):
    return Partitioned(
        Chunk("load", reader=reader, processor=processor, writer=TableWriter("payments"), transferable=True)
    )


def add_arrow_exports(batch):
    from batch_celery.items.arrow import ArrowSqlReader, ParquetWriter

    for name, writer in ("export_csv", CsvWriter), ("export_parquet", ParquetWriter):
        step = Chunk("export", reader=ArrowSqlReader(PAYMENTS.select()), writer=writer(Param("path"), merge=True))
        batch.job(name, Partitioned(step))


def nothing(ctx):
    pass


def nap(ctx):
    time.sleep(ctx.params["seconds"])


def stamp(ctx):
    ctx.state["at"] = time.time()


def count_up(ctx):
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    return REPEAT if ctx.state["calls"] < ctx.params["n"] else None


def numbered(ctx, grid_size):
    return {str(number): {"number": number} for number in range(ctx.params["n"])}


def charges(ctx):
    return range(ctx.partition.get("first", 0), ctx.params["n"], ctx.partition.get("step", 1))


def thirds(ctx, grid_size):
    return {str(first): {"first": first, "step": 3} for first in range(3)}


def make(broker, database_url, mode):
    """Everything but the mode is left at its default."""
    app = Celery("bench", broker=broker, set_as_current=False)
    app.conf.update(batch_database_url=database_url, batch_mode=mode)
    batch = Batch(app)
    batch.job("rows", load(CsvReader(Param("path"), ROW, storage_options=storage_options), tidy_row))
    batch.job("arrow", load(arrow_reader, tidy_batch))
    batch.job("xml", load(XmlReader(Param("path"), "payment", ROW), tidy_row))
    batch.job("xlsx", load(ExcelReader(Param("path"), ROW), tidy_row))
    batch.job("export_rows", Chunk("export", reader=SqlReader(PAYMENTS.select()), writer=CsvWriter(Param("path"))))
    if "BENCH_ARROW_EXPORTS" in os.environ:  # Only on request, because a writer cannot be imported late.
        add_arrow_exports(batch)
    batch.job("fan", Flow(Partitioned(Tasklet("part", nothing), numbered), Tasklet("join", nothing)))
    batch.job("sequence", Flow(*(Tasklet(f"step{number}", nothing) for number in range(STEPS))))
    batch.job("naps", Partitioned(Tasklet("nap", nap), numbered))
    batch.job("stamp", Tasklet("stamp", stamp))
    batch.job("commits", Tasklet("count", count_up))
    charge = charging(charges, rate=Rate("psp", 20), writer=TableWriter("numbers"))
    batch.job("charges", charge)
    batch.job("spread_charges", Partitioned(charge, thirds))
    return batch


if "BENCH_MODE" in os.environ:
    app = make(os.environ["BENCH_BROKER"], os.environ["BENCH_DATABASE"], os.environ["BENCH_MODE"]).app
