"""A plain iterable that breaks the promise of its `resume` loses and doubles nothing."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Skip
from batch_celery.errors import InputError
from batch_celery.items import TableWriter
from batch_celery.runtime.chunk.adapters import IterableReader
from tests.items.owners import Owner, execute, query
from tests.steps.ledger import Entry


@dataclass
class Row:
    status: str
    number: int


SHAPES = [
    lambda n, status: n,
    lambda n, status: n / 2,
    lambda n, status: {"status": status, "id": n},
    lambda n, status: ("x", n // 2, n % 2, status),
    lambda n, status: {"node": {"status": status, "name": f"n{n}"}},
    lambda n, status: Row(status, n),
]


def failing_once(at):
    errors = [OSError()]

    def process(item):
        if errors and at(item):
            raise errors.pop()
        return item

    return process


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("order", "status"), [([3, 1, 2, 4, 5], "COMPLETED"), ([4, 2, 3, 1, 5], "FAILED")])
def test_all_counted_items_are_compared(sqlite_batch, shape, order, status):
    items, written = [shape(n, "new") for n in range(1, 6)], []
    process = failing_once(lambda item: item == shape(4, "new"))
    step = Chunk("load", lambda ctx: items, lambda rows, ctx: written.extend(rows), process, size=3, resume="count")
    job = sqlite_batch.job("job", step)
    job.run()
    items[:] = [shape(n, "done" if n < 4 else "new") for n in order]

    assert job.run().status == status
    assert written == [shape(n, "new") for n in range(1, 6 if status == "COMPLETED" else 4)]


def test_a_count_of_version_0_1_0_is_resumed():
    stored, items = [2, "5283216360c3f6a2"], []
    opened = Owner().open(IterableReader([1, 2, 3], counts=True), stored)
    Owner().open(IterableReader([1, 2, 3], counts=True), opened.checkpoint()).read_into(items, 9)
    assert items == [3]
    with pytest.raises(InputError, match="other items"):
        Owner().open(IterableReader([1, 3, 2], counts=True), stored)


def insert(rows, ctx):
    ctx.connection.execute(sa.text("INSERT INTO t VALUES (:n)"), rows)


def replace(rows, ctx):
    ctx.connection.execute(sa.text("DELETE FROM t WHERE n = :n"), rows)
    insert(rows, ctx)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(
    ("writer", "is_safe"),
    [(insert, False), (TableWriter("t"), False), (replace, True), (TableWriter("t", upsert=True), True)],
)
def test_written_items_that_come_again_are_not_added_twice(batch, db, kind, writer, is_safe):
    execute(db, f"CREATE TABLE t (n INTEGER {'PRIMARY KEY' * is_safe})")
    rows, process = [{"n": n} for n in range(1, 6)], failing_once(lambda row: row["n"] == 3)
    job = batch.job("job", Chunk("load", lambda ctx: kind(rows), writer, process, size=2, resume="start"))
    job.run()

    if not is_safe:
        assert "already written" in job.run().error.message
        del rows[:2]
    assert job.run().status == "COMPLETED"
    assert query(db, "SELECT n FROM t ORDER BY n") == [(n,) for n in range(1, 6)]


def test_what_is_left_may_equal_what_is_written(batch, db):
    execute(db, "CREATE TABLE t (n INTEGER)")
    calls = iter(range(99))

    def left(ctx):
        return [{"n": 5}] * (6 - len(query(db, "SELECT n FROM t")))

    job = batch.job("job", Chunk("load", left, insert, failing_once(lambda _: next(calls) == 2), 2, resume="start"))
    assert [job.run().status, job.run().status] == ["FAILED", "COMPLETED"]
    assert len(query(db, "SELECT n FROM t")) == 6


@pytest.mark.parametrize("kind", [Entry, SimpleNamespace, dict])
@pytest.mark.parametrize("changes_from", [0, 40, 99])
def test_a_skipped_items_change_to_a_large_shared_table_is_never_kept(sqlite_batch, kind, changes_from):
    table = [kind(note="") for _ in range(200)]
    fields = [each if kind is dict else vars(each) for each in table]

    def book(item):
        if item.n >= changes_from:
            fields[item.n]["note"] = "booked"
        return 1 / (item.n - 40)

    items = [SimpleNamespace(n=n, table=table) for n in range(50)]
    skip = Skip(ZeroDivisionError, limit=1)
    step = Chunk("book", lambda ctx: items, lambda *_: None, book, resume="count", size=50, skip=skip)
    execution = sqlite_batch.job("job", step).run()

    if changes_from == 40 and kind is not Entry:
        assert "share a list of 200 entries" in execution.error.message
    else:
        assert (execution.status, fields[40]["note"]) == ("COMPLETED", "")
