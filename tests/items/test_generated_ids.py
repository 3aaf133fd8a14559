"""A generated id never replaces a row, and explicit ids leave the sequence usable."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Partitioned, Skip
from batch_celery.errors import StepError
from batch_celery.items import MultiWriter, TableWriter
from tests.items.owners import Owner, execute, query, write

on_postgres = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def create(db, *options):
    key = sa.Column("id", sa.Integer, *options, primary_key=True)
    table = sa.Table("t", sa.MetaData(), key, sa.Column("name", sa.String(9)))
    table.drop(db, checkfirst=True)
    table.create(db)
    return table


def people(*ids):
    return [{"id": each, "name": str(place)} for place, each in enumerate(ids, 1)]


def job(batch, items, writer, name="load", **options):
    return batch.job(name, Chunk("load", reader=lambda ctx: items, resume="count", writer=writer, **options))


def ids(db):
    return [each for (each,) in query(db, "SELECT id FROM t ORDER BY name")]


def next_id(db):
    return query(db, "SELECT nextval(pg_get_serial_sequence('t', 'id'))")[0][0]


@pytest.mark.parametrize("options", [{}, {"copy": False}, {"upsert": True}], ids=str)
def test_generated_ids_follow_the_explicit_ones(db, options):
    for generator in [[], [sa.Identity()], [sa.Sequence("numbers")]]:
        table = create(db, *generator)
        write(db, TableWriter(table, **options), people(2, 1, None, 900_000, " ", 7))
        write(db, TableWriter(table, **options), [{"name": "7"}])
        assert ids(db) == [2, 1, 3, 900_000, 900_001, 7, 900_002], generator


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_a_sequence_in_a_columns_default_is_moved_too(db):
    default = "nextval('s')" if db.name == "postgresql" else "nextval(s)"
    execute(db, "CREATE SEQUENCE s CACHE 20", f"CREATE TABLE t (id int DEFAULT {default} UNIQUE, name text)")
    write(db, TableWriter("t"), [{"name": "1"}, {"id": 2, "name": "2"}, {"id": 3, "name": "3"}, {"name": "4"}])
    *explicit, last = ids(db)
    assert explicit == [1, 2, 3]
    assert last > 3


@on_postgres
def test_batches_views_and_descending_sequences_are_covered(db):
    create(db)
    execute(db, "CREATE VIEW v AS SELECT * FROM t")
    for name, items, following in [
        ("t", pa.table({"id": [5, 3]}), 6),
        ("t", pa.table({"id": ["100", "99"]}), 101),
        ("v", people(200), 201),
    ]:
        write(db, TableWriter(name), items)
        assert next_id(db) == following
    execute(db, "DROP VIEW v")
    create(db, sa.Identity(increment=-2))
    write(db, TableWriter("t"), people(-1, -600_000, 4, None))
    assert ids(db) == [-1, -600_000, 4, -600_003]


def test_a_skipped_rows_id_does_not_use_the_sequence_up(db, batch):
    execute(db, f"CREATE TABLE t (id {'integer' if db.name == 'sqlite' else 'serial'} PRIMARY KEY, name text NOT NULL)")
    items = [{"id": 1, "name": "1"}, {"id": 2**31 - 1, "name": None}, {"id": None, "name": "3"}]
    job(batch, items, TableWriter("t"), skip=Skip(sa.exc.IntegrityError, limit=1)).run()
    assert ids(db) == [1, 2]


@on_postgres
def test_an_upsert_replaces_no_row_when_the_sequence_is_behind(db):
    create(db)
    execute(db, "INSERT INTO t VALUES (1, 'old')")
    with pytest.raises(sa.exc.IntegrityError):
        write(db, TableWriter("t", upsert=True), people(None))
    assert query(db, "SELECT * FROM t") == [(1, "old")]


def test_an_explicit_id_never_replaces_the_row_that_was_given_it_even_after_a_restart(db, batch):
    create(db)
    outages = [OSError("down")]

    def notify(items, ctx):
        if items[0]["name"] == "3" and outages:
            raise outages.pop()

    writer = MultiWriter(TableWriter("t", upsert=True), notify)
    first = job(batch, people(1, None, 1, 2, 3), writer, size=2, skip=Skip(sa.exc.IntegrityError, limit=1)).run()
    (skip,) = first.restart(here=True).skips()
    assert (skip.position, "already generated" in skip.error) == (4, True)
    assert query(db, "SELECT * FROM t ORDER BY id") == [(1, "3"), (2, "2"), (3, "5")]


def test_a_later_partition_never_replaces_a_row_that_an_earlier_one_generated(db, batch):
    create(db)
    parts = {"a": people(1, None), "b": [{"id": 2, "name": "3"}]}
    step = Chunk(
        "load",
        reader=lambda ctx: parts[ctx.partition_name],
        resume="count",
        writer=TableWriter("t", upsert=True),
    )
    first = batch.job("load", Partitioned(step, partitioner=lambda ctx, grid_size: {name: {} for name in parts})).run()
    for execution in (first, first.restart(here=True)):
        assert "already generated" in execution.error.message
    assert query(db, "SELECT * FROM t ORDER BY id") == [(1, "1"), (2, "2")]


@on_postgres
def test_writers_side_by_side_neither_wait_for_each_other_nor_move_the_sequence_back(db):
    create(db)
    with db.begin() as one, db.begin() as other:
        other.exec_driver_sql("SET lock_timeout = '5s'")
        writers = [Owner(db, connection=each).open(TableWriter("t")) for each in (one, other)]
        writers[0].write(people(500_000))
        writers[1].write(people(100_000))
        assert next_id(db) == 500_001


@on_postgres
def test_an_app_never_draws_an_id_twice_during_a_load(db):
    create(db)
    done = threading.Event()

    def draw():
        drawn = []
        while not done.is_set():
            drawn += query(db, "SELECT nextval('t_id_seq') FROM generate_series(1, 50)")
        return drawn

    with ThreadPoolExecutor() as pool, db.begin() as connection:
        app = pool.submit(draw)
        try:
            writer = Owner(db, connection=connection).open(TableWriter("t", upsert=True))
            for _ in range(200):
                writer.write(people(next_id(db) + 20))
        finally:
            done.set()
    assert app.result() == sorted(set(app.result()))


@on_postgres
def test_a_role_that_may_not_set_the_sequence_draws_from_it_or_is_refused(db):
    create(db, sa.Identity())
    role = db.url.database
    execute(db, f"CREATE ROLE {role} LOGIN", f"GRANT ALL ON t TO {role}", "INSERT INTO t (name) VALUES ('0')")
    limited = sa.create_engine(db.url.set(username=role), poolclass=sa.NullPool)
    write(limited, TableWriter("t", upsert=True), people(1))
    with pytest.raises(StepError, match=f"GRANT USAGE, UPDATE ON SEQUENCE t_id_seq TO {role}"):
        write(limited, TableWriter("t"), people(50_000))
    assert query(db, "SELECT * FROM t") == [(1, "1")]
    execute(db, f"GRANT USAGE ON t_id_seq TO {role}")
    write(limited, TableWriter("t"), people(50_000))
    assert next_id(db) == 50_001
