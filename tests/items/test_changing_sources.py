"""A job that changes its own source reads each item once, or fails before it could do otherwise."""

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Partitioned, Skip
from batch_celery.items import OrmWriter, PagedReader, SqlReader, TableWriter, key_ranges
from tests.items.owners import execute, query
from tests.steps.ledger import Base, Entry

rows = sa.Table(
    "t",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("region", sa.Integer),
    sa.Column("visits", sa.Integer),
)
ALL, NEW = sa.select(rows), sa.select(rows).where(rows.c.visits == 0)
KEYLESS = sa.select(sa.table("t", sa.column("id"), sa.column("visits")))


@pytest.fixture
def visit(batch, db):
    """Runs a job that makes `change` to each row. Gives its error, and how often each row was written."""
    rows.create(db)
    execute(db, "INSERT INTO t VALUES " + ", ".join(f"({n * 10}, {n % 2}, 0)" for n in range(1, 9)))

    def run(select, change, **partitions):
        def write(items, ctx):
            ctx.connection.execute(sa.text(f"UPDATE t SET visits = visits + 1, {change} WHERE id = :id"), items)

        step = Chunk("visit", SqlReader(select, key="id", page_size=2), write, size=2)
        error = batch.job("job", Partitioned(step, grid_size=2, **partitions) if partitions else step).run().error
        return error and error.message, {visits for (visits,) in query(db, "SELECT visits FROM t")}

    return run


@pytest.mark.parametrize(
    ("select", "partitions"),
    [(ALL, {}), (KEYLESS, {}), (ALL, {"partitioner": None}), (ALL, {"partitioner": key_ranges(rows.c.id)})],
)
def test_a_key_that_moves_ahead_is_refused(visit, select, partitions):
    error, visits = visit(select, "id = id + 41", **partitions)
    assert "changed t.id" in error
    assert max(visits) < 2


@pytest.mark.parametrize(
    ("select", "change"), [(ALL, "id = id + 1000"), (ALL, "id = -id"), (ALL, "id = id"), (NEW, "id = id + 41")]
)
def test_a_key_may_move_to_where_it_is_not_read(visit, select, change):
    assert visit(select, change) == (None, {1})


@pytest.mark.parametrize(
    ("select", "change", "is_refused"),
    [(ALL, "region = 1 - region", True), (ALL, "region = 7", False), (NEW, "region = 1 - region", False)],
)
def test_a_row_may_not_move_to_another_partition_of_the_users_own(visit, select, change, is_refused):
    error, visits = visit(
        lambda ctx: select.where(rows.c.region == ctx.partition.region),
        change,
        partitioner=lambda *_: {f"r{n}": {"region": n} for n in (0, 1)},
    )
    assert (bool(error) and "from partition" in error, visits) == (is_refused, {0} if is_refused else {1})


@pytest.mark.parametrize(("step", "is_refused"), [(15, True), (1000, False)])
def test_an_objects_key_is_watched_too(batch, db, step, is_refused):
    Base.metadata.create_all(db)
    execute(db, "INSERT INTO entries (id) VALUES (10), (20), (30), (40)")

    def renumber(entry):
        entry.id += step
        return entry

    chunk = Chunk("renumber", SqlReader(sa.select(Entry)), OrmWriter(), renumber, 2, Skip(Exception, limit=9))
    error = batch.job("job", chunk).run().error

    assert (error is not None and "changed entries.id" in error.message) == is_refused
    assert query(db, "SELECT id FROM entries ORDER BY id") == [(n + step * (not is_refused),) for n in (10, 20, 30, 40)]


@pytest.mark.parametrize("size", [3, 5, 10, None])
@pytest.mark.parametrize("paging", ["page", "offset", "key"])
def test_pages_that_shift_as_items_are_removed_are_refused(sqlite_batch, size, paging):
    left, written = list(range(1, 29)), []

    def fetch(cursor, ctx):
        at = cursor or 0
        rest = {"page": left[at * 5 :], "offset": left[at:], "key": [n for n in left if n > at]}[paging]
        return rest[:5], len(rest) > 5 and {"page": at + 1, "offset": at + 5, "key": rest[4]}[paging]

    def write(items, ctx):
        written.extend(items)
        left[:] = [n for n in left if n not in items]

    job = sqlite_batch.job("job", Chunk("work", PagedReader(fetch), write, size=size))

    if paging == "key":
        assert (job.run().status, left) == ("COMPLETED", [])
    else:
        assert "moved up" in job.run().error.message
        assert job.run().status == "FAILED"
    assert written == list(range(1, len(written) + 1))


def test_few_pages_are_fetched_twice(sqlite_batch):
    fetched = []

    def fetch(page, ctx):
        fetched.append(page)
        return [page], page < 50 and page + 1

    job = sqlite_batch.job("job", Chunk("work", PagedReader(fetch, start=1), lambda *_: None, size=1))
    assert job.run().counts.written == 50
    assert len(fetched) <= 58


COLLATIONS = {"sqlite": ("TEXT", "TEXT COLLATE NOCASE"), "postgresql": ("TEXT", "CHAR(9)")}


@pytest.mark.parametrize(("source", "target", "is_ordered"), [(0, 1, True), (1, 1, False), (1, 0, False)])
def test_an_upsert_runs_in_order_if_its_target_merges_keys(batch, db, source, target, is_ordered):
    types = COLLATIONS.get(db.name, ("VARCHAR(9) COLLATE utf8mb4_nopad_bin", "VARCHAR(9) COLLATE utf8mb4_general_ci"))
    for name, kind in (("a", source), ("b", target)):
        execute(db, f"CREATE TABLE {name} (code {types[kind]} PRIMARY KEY, n INTEGER)")
    execute(db, "INSERT INTO a VALUES ('p', 0), ('q', 1)")
    reader = SqlReader(sa.select(sa.Table("a", sa.MetaData(), autoload_with=db)))
    step = Chunk("copy", reader, TableWriter("b", upsert=True), lambda row: 1 / row["n"] and row)

    partitions = batch.job("job", Partitioned(step, grid_size=2)).run().steps[0].partitions

    assert [each.status for each in partitions] == ["FAILED", "STOPPED" if is_ordered else "COMPLETED"]
