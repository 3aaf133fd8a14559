"""A partitioned upsert ends with the same table as an unpartitioned one."""

import random

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Listener, Partitioned, Tasklet
from batch_celery.items import CsvReader, MultiWriter, SqlReader, TableWriter, key_ranges

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

tables = sa.MetaData()
changes = sa.Table(
    "changes", tables, sa.Column("id", sa.Integer, primary_key=True), sa.Column("account", sa.Integer, nullable=False)
)
latest = sa.Table(
    "latest",
    tables,
    sa.Column("account", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("id", sa.Integer),
)
copies = changes.to_metadata(tables, name="copies")
ROWS = [{"id": n, "account": 1 + random.Random(n).randrange(30)} for n in range(1, 201)]
UPSERT = TableWriter(latest, upsert=True)


@pytest.fixture
def contents(db):
    tables.create_all(db)
    with db.begin() as connection:
        connection.execute(changes.insert(), ROWS)

    def read(table):
        with db.connect() as connection:
            return dict(connection.execute(sa.select(table)).all())

    return read


class FailsOnce(Listener):
    def __init__(self, partition):
        self.left = {partition}

    def after_chunk(self, ctx):
        if ctx.partition_name in self.left:
            self.left.clear()
            raise OSError


def statuses(execution):
    return [each.status for each in execution.steps[0].partitions]


@pytest.mark.parametrize("source", ["file", "table"])
def test_a_failed_partition_holds_back_the_later_ones(batch, contents, tmp_path, source):
    (path := tmp_path / "in.csv").write_text("id,account\n" + "".join("{id},{account}\n".format(**row) for row in ROWS))
    reader = CsvReader(path) if source == "file" else SqlReader(sa.select(changes))
    step = Chunk("load", reader, MultiWriter(UPSERT), listeners=[FailsOnce("2")])
    job = batch.job("job", Partitioned(step, lambda ctx, size: renamed(reader.partitions(ctx, size)), grid_size=4))

    failed = job.run()
    assert (failed.status, statuses(failed)) == ("FAILED", ["COMPLETED", "FAILED", "STOPPED", "STOPPED"])

    assert job.run().status == "COMPLETED"
    assert contents(latest) == {row["account"]: row["id"] for row in ROWS}


def renamed(plan):
    return {str(number): values for number, values in enumerate(plan.values(), 1)}


DISJOINT = {
    "primary key": (SqlReader(sa.select(changes)), None, TableWriter(copies, upsert=True), None),
    "with a processor": (SqlReader(sa.select(changes)), dict, TableWriter(copies, upsert=True), None),
    "the reader's key": (SqlReader(sa.select(changes), key="account"), None, UPSERT, None),
    "ranges": (SqlReader(sa.select(changes)), None, UPSERT, key_ranges(changes.c.account)),
    "no upsert": (SqlReader(sa.select(changes)), None, TableWriter(copies), None),
}


@on_sqlite
@pytest.mark.parametrize("case", DISJOINT)
def test_partitions_that_cannot_share_a_key_do_not_wait_for_each_other(batch, contents, case):
    reader, processor, writer, partitioner = DISJOINT[case]
    step = Chunk("load", reader, writer, processor, listeners=[FailsOnce("1")])
    job = batch.job("job", Partitioned(step, partitioner, grid_size=3))

    assert statuses(job.run()) == ["FAILED", "COMPLETED", "COMPLETED"]
    assert job.run().status == "COMPLETED"
    assert contents(latest) == {row["account"]: row["id"] for row in ROWS} or len(contents(copies)) == len(ROWS)


@on_sqlite
def test_a_processor_that_changes_the_key_is_refused_until_the_order_is_chosen(batch, contents):
    def fold(row):
        row["id"] = 1 + row["id"] % 50
        return row

    step = Chunk("load", SqlReader(sa.select(changes)), TableWriter(copies, upsert=True), fold)

    assert "ordered=True" in batch.job("unknown", Partitioned(step, grid_size=3)).run().error.message
    assert contents(copies) == {}
    assert batch.job("ordered", Partitioned(step, grid_size=3, ordered=True)).run().status == "COMPLETED"
    assert contents(copies) == {1 + row["id"] % 50: row["account"] for row in ROWS}


def test_a_stop_ends_the_partitions_that_wait(batch):
    stops = [lambda ctx: batch.execution(ctx.execution_id).stop()]
    work = Tasklet("work", lambda ctx: stops.pop()(ctx) and None if stops else None)
    job = batch.job("job", Partitioned(work, lambda *_: {name: {} for name in "abc"}, ordered=True))

    stopped = job.run()

    assert (stopped.status, statuses(stopped)) == ("STOPPED", ["COMPLETED", "STOPPED", "STOPPED"])
    assert statuses(job.run()) == ["COMPLETED"] * 3
