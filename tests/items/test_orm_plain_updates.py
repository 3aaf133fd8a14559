"""`OrmWriter` saves plain changes without a flush. A subclass always flushes, and the two must agree."""

import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from itertools import count
from uuid import UUID

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, Skip
from batch_celery.items import OrmWriter, SqlReader
from tests.items.owners import execute, query

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
on_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
names = (f"job{n}" for n in count())


class FlushingWriter(OrmWriter):
    pass


class Base(orm.DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    place = orm.mapped_column(sa.Integer, unique=True)
    text = orm.mapped_column("the text", sa.String(12), default="old")
    number = orm.mapped_column(sa.BigInteger, default=0)
    amount = orm.mapped_column(sa.Numeric(8, 2), default=Decimal("1.50"))
    ratio = orm.mapped_column(sa.Double)
    flag = orm.mapped_column(sa.Boolean)
    day = orm.mapped_column(sa.Date)
    local = orm.mapped_column(sa.DateTime)
    moment = orm.mapped_column(sa.DateTime(timezone=True))
    token = orm.mapped_column(sa.Uuid)
    log = orm.mapped_column(sa.JSON, default=[])
    mark = orm.mapped_column(sa.Integer, onupdate=7)


EAST = timezone(timedelta(hours=5, minutes=30))
VALUES = {
    "text": ["old", "", "NULL", 'a"b', "a\\b", "{a,b}", " a\tb\r\n", "é€😀", "%s :a", "'", "far too long a text"],
    "number": [0, -1, 2**63 - 1, -(2**63)],
    "amount": [Decimal(text) for text in ("1.50", "1.5", "0.005", "-2.25", "1E+3", "0E-9", "1E+9")],
    "ratio": [0.1, -0.0, 1e300, 5e-324],
    "flag": [True, False],
    "day": [date(1000, 1, 1), date(9999, 12, 31)],
    "local": [datetime(2026, 10, 25, 2, 30, 0, 999999)],
    "moment": [datetime(2026, 3, 29, 1, tzinfo=UTC), datetime(2026, 1, 1, 0, 0, 1, 5, EAST)],
    "token": [UUID(int=5)],
}
ODD_VALUES = {
    "amount": [Decimal("NaN"), 1.005, 3],
    "ratio": [float("nan"), float("-inf")],
    "local": [datetime(2026, 1, 1, tzinfo=EAST)],
    "moment": [datetime(2026, 1, 1)],
    "log": [{"a": "\\"}, "12"],
    "place": [1, 1000],
}


def fill(db, rows):
    Base.metadata.create_all(db)
    with db.begin() as connection:
        connection.execute(sa.delete(Entry))
        connection.execute(sa.insert(Entry), [{"id": n, "place": n} for n in range(1, rows + 1)])


def run(batch, processor, writer=None, **options):
    step = Chunk("change", SqlReader(sa.select(Entry)), processor=processor, writer=writer or OrmWriter(), **options)
    execution = batch.job(next(names), step).run()
    assert execution.error is None
    return execution


def test_rows_objects_and_skips_are_those_of_a_flush(batch, db):
    def outcome(writer):
        entries = []

        def change(entry):
            dice = random.Random(entry.id)
            values = ODD_VALUES if entry.id > 50 else VALUES
            for name in dice.sample(sorted(values), dice.randrange(5)):
                setattr(entry, name, dice.choice([None, *values[name]]))
            entries.append(entry)
            return entry

        fill(db, 70)
        execution = run(batch, change, writer, size=25, skip=Skip(sa.exc.StatementError, limit=70))
        skipped = [each.position for each in execution.skips()]
        columns = Entry.__mapper__.columns.keys()
        saved = [[vars(each)[name] for name in columns] for each in entries if each.id not in skipped]
        return skipped, list(map(repr, query(db, sa.select(Entry.__table__).order_by("id")))), list(map(repr, saved))

    assert outcome(OrmWriter()) == outcome(FlushingWriter())


@on_sqlite
@pytest.mark.parametrize("writer", [OrmWriter(), FlushingWriter()], ids=["plain", "flush"])
def test_json_that_is_changed_in_place_and_assigned_again_is_saved(batch, db, writer):
    def note(entry):
        entry.log += [entry.id]
        return entry

    fill(db, 2)
    run(batch, note, writer)
    assert query(db, sa.select(Entry.log).order_by("id")) == [([1],), ([2],)]


def add_one(entry):
    entry.number += 1
    return entry


@on_sqlite
@pytest.mark.parametrize(("target", "event"), [(orm.Session, "before_flush"), (Entry, "after_update")])
def test_listeners_hear_of_the_changes(batch, db, target, event):
    heard = []

    def listener(*arguments):
        heard.extend(each.id for each in (arguments[0].dirty if target is orm.Session else arguments[2:]))

    fill(db, 2)
    sa.event.listen(target, event, listener)
    try:
        run(batch, add_one)
    finally:
        sa.event.remove(target, event, listener)
    assert sorted(heard) == [1, 2]


@on_postgresql
def test_a_row_that_was_changed_or_deleted_meanwhile_is_noticed(batch, db):
    others = ["UPDATE entries SET number = 10 WHERE id = 1", "DELETE FROM entries WHERE id = 2"]

    def interfere(entry):
        if entry.id == 3 and others:
            execute(db, others.pop(0))
        return add_one(entry)

    fill(db, 3)
    execution = run(batch, interfere, transferable=True, skip=Skip(orm.exc.StaleDataError, limit=1))
    assert query(db, "SELECT id, number FROM entries ORDER BY id") == [(1, 11), (3, 1)]
    assert [each.position for each in execution.skips()] == [2]


@on_postgresql
def test_a_trigger_sees_the_rows_updated_one_by_one(batch, db):
    fill(db, 3)
    execute(
        db,
        "CREATE TABLE totals (total bigint)",
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN INSERT INTO totals SELECT sum(number) FROM entries; RETURN NULL; END'",
        "CREATE TRIGGER note AFTER UPDATE ON entries FOR EACH ROW EXECUTE FUNCTION note()",
    )
    run(batch, add_one)
    assert query(db, "SELECT total FROM totals ORDER BY 1") == [(1,), (2,), (3,)]


@on_postgresql
def test_a_check_that_reads_the_table_sees_the_earlier_rows(batch, db):
    fill(db, 3)
    execute(
        db,
        "CREATE FUNCTION total() RETURNS numeric STABLE LANGUAGE sql AS 'SELECT sum(number) FROM entries'",
        "ALTER TABLE entries ADD CHECK (total() < 2)",
    )
    run(batch, add_one, skip=Skip(sa.exc.IntegrityError, limit=1))
    assert query(db, "SELECT number FROM entries ORDER BY id") == [(1,), (1,), (0,)]
