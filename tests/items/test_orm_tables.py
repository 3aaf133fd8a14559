"""`OrmWriter` takes the same care of ids and tables as `TableWriter`."""

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, Skip
from batch_celery.items import OrmWriter
from tests.items.owners import execute, query

on_mysql = pytest.mark.parametrize("database_url", ["mysql"], indirect=True)


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    note = orm.mapped_column(sa.Text)
    lines = orm.relationship("Line")


class Line(Base):
    __tablename__ = "line"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    order_id = orm.mapped_column(sa.ForeignKey(Order.id))


@pytest.fixture
def load(batch, db):
    Base.metadata.create_all(db)

    def run(items, make, *, merge=False, **options):
        writer = OrmWriter(merge=merge)
        step = Chunk("load", reader=lambda ctx: items, resume="count", processor=make, writer=writer, **options)
        return batch.job("load", step).run()

    return run


@pytest.mark.parametrize("merge", [False, True])
def test_generated_ids_follow_the_explicit_ones_in_cascades_too(db, load, merge):
    load([{"id": 1}, {"id": 7}, {}], lambda key: Order(**key, lines=[Line(**key)]), merge=merge)
    assert query(db, "SELECT id, order_id FROM line ORDER BY id") == [(1, 1), (7, 7), (8, 8)]


@pytest.mark.parametrize("size", [1, 9])
def test_a_merge_never_replaces_a_row_whose_id_the_step_generated(db, load, size):
    items = [{"note": "new"}, {"id": 1, "note": "other"}, {"id": 50, "note": "a"}, {"id": 50, "note": "b"}]
    execution = load(
        items, lambda item: Order(**item), merge=True, size=size, skip=Skip(sa.exc.IntegrityError, limit=1)
    )
    # A rollback uses generated ids up, so the first row may get another one when the chunk is tried in parts.
    skipped = [items[skip.position - 1]["note"] for skip in execution.skips()]
    assert sorted([*skipped, *(note for (note,) in query(db, "SELECT note FROM orders"))]) == ["b", "new", "other"]


@on_mysql
def test_a_cascade_into_a_table_that_cannot_roll_back_is_refused_before_any_row(db, load):
    execute(db, "DROP TABLE line", "CREATE TABLE line (id serial, order_id int) ENGINE=MyISAM")
    execution = load([1], lambda _: Order(lines=[Line()]))
    assert "'line' uses the MyISAM engine" in execution.error.message
    assert query(db, "SELECT * FROM line") == []


@on_mysql
def test_objects_that_each_fit_a_packet_are_written_whatever_their_sum(db, load):
    count = query(db, "SELECT @@max_allowed_packet")[0][0] // 60_000 + 1
    load(range(count), lambda _: Order(note="x" * 60_000), size=count)
    assert query(db, "SELECT count(*) FROM orders") == [(count,)]
