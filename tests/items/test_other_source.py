"""A SqlReader that reads another database than its step writes to."""

import itertools
import sqlite3
import uuid
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, Param, Partitioned
from batch_celery.errors import DefinitionError
from batch_celery.items import MultiWriter, OrmWriter, SqlReader, TableWriter, key_ranges
from tests.conftest import DATABASE_FIXTURES
from tests.items.owners import execute, query
from tests.items.test_job_contract import Saboteur

only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    name = orm.mapped_column(sa.String(9))
    total = orm.mapped_column(sa.Numeric(9, 2))
    day = orm.mapped_column(sa.Date)
    at = orm.mapped_column(sa.DateTime)
    is_paid = orm.mapped_column(sa.Boolean)
    data = orm.mapped_column(sa.LargeBinary)


orders = Order.__table__
ROWS = [
    (n * n, f"中{n}" if n % 3 else None, Decimal(n) / 4, date(2026, 1, n), datetime(2026, 2, 9 - n, 3), n < 3, b"\0")
    for n in range(1, 7)
]


def fill(url):
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(orders.insert().values(ROWS))
    return engine


@pytest.fixture
def source(tmp_path):
    return fill(f"sqlite:///{tmp_path / 'source #1.sqlite3'}")


@pytest.fixture
def target(db):
    Base.metadata.create_all(db)
    return db


def rows_of(engine):
    return query(engine, sa.select(orders).order_by(orders.c.id))


def as_reader(engine):
    """The URL for a user who may only read the table."""
    user = f"reader_{uuid.uuid4().hex[:8]}"
    if engine.name == "postgresql":
        execute(engine, f"CREATE USER {user} PASSWORD 'hush-hush'", f"GRANT SELECT ON orders TO {user}")
        execute(engine, f"ALTER USER {user} SET default_transaction_read_only = on")
    else:
        user_at = f"{user}@'127.0.0.1'"
        execute(engine, f"CREATE USER {user_at} IDENTIFIED BY 'hush-hush'", f"GRANT SELECT ON orders TO {user_at}")
    return engine.url.set(username=user, password="hush-hush").render_as_string(hide_password=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "database_url", "options"),
    [
        ("sqlite", "postgresql", None),
        ("postgresql", "mysql", {}),
        ("mysql", "sqlite", {"partitioner": key_ranges(orders.c.day)}),
    ],
    indirect=["database_url"],
)
def test_a_copy_that_fails_at_every_position_is_whole_and_leaves_the_source_alone(
    request, batch, target, kind, options, caplog
):
    caplog.set_level("DEBUG", "batch_celery")
    source = fill(request.getfixturevalue(DATABASE_FIXTURES[kind]))
    url = source.url if kind == "sqlite" else as_reader(source)
    before = kind == "sqlite" and Path(url.database).read_bytes()
    reflected = sa.Table("orders", sa.MetaData(), autoload_with=source)
    reader = SqlReader(sa.select(reflected).order_by(reflected.c.at), database=url, page_size=2)

    step = Chunk("copy", reader=reader, writer=MultiWriter(TableWriter("orders"), Saboteur()), size=2)
    job = batch.job("copy", step if options is None else Partitioned(step, grid_size=2, **options))
    for failures in itertools.count():
        if (execution := job.run()).status == "COMPLETED":
            break
        assert "Sabotage" in str(execution.error)
        assert failures < 6
    assert failures
    assert rows_of(target) == ROWS
    assert len(execution.steps[0].partitions) == (0 if options is None else 2)

    assert sa.inspect(source).get_table_names() == ["orders"]
    assert not before or Path(url.database).read_bytes() == before
    stored = [query(target, f"SELECT * FROM {name}") for name in sa.inspect(target).get_table_names()]
    assert "hush" not in repr(stored) + caplog.text


@pytest.mark.slow
@only_sqlite
def test_a_lost_connection_to_the_source_costs_nothing_and_a_refusal_shows_no_password(
    batch, target, postgres_url, caplog
):
    source = fill(postgres_url)
    cuts = ["SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database()"]

    def cut(items, ctx):
        if cuts:
            execute(source, f"{cuts.pop()} AND pid <> pg_backend_pid()")

    reader = SqlReader(sa.select(orders), database=postgres_url, page_size=2)
    step = Chunk("copy", reader=reader, writer=MultiWriter(TableWriter("orders"), cut), size=2, transferable=True)
    assert batch.job("copy", step).run().status == "COMPLETED"
    assert rows_of(target) == ROWS

    reader = SqlReader(sa.select(orders), database=source.url.set(username="nobody", password="hush-hush"))
    error = str(batch.job("wrong", Chunk("copy", reader=reader, writer=TableWriter("orders"))).run().error)
    assert "Check the database= of the SqlReader of step 'copy'" in error
    assert "hush" not in error + caplog.text


@only_sqlite
@pytest.mark.parametrize("in_partitions", [False, True])
def test_a_copy_that_names_only_one_database_is_refused(batch, target, source, in_partitions):
    twin = orders.to_metadata(sa.MetaData())
    forms = [
        {"reader": SqlReader(sa.select(orders)), "writer": TableWriter("orders")},
        {"reader": SqlReader(sa.select(Order)), "writer": TableWriter(Order, upsert=True)},
        {"reader": SqlReader(sa.select(Order)), "writer": OrmWriter(merge=True)},
        {"reader": SqlReader(sa.select(orders)), "writer": TableWriter(twin, upsert=True), "processor": dict},
    ]
    for number, (form, database) in enumerate(itertools.product(forms, [source.url, None])):
        step = Chunk("copy", database=database, **form)
        error = batch.job(f"copy{number}", Partitioned(step) if in_partitions else step).run().error
        assert "onto itself" in str(error)
        assert "SqlReader(select, database=SOURCE), database=TARGET" in str(error)
    assert (rows_of(source), rows_of(target)) == (ROWS, [])


@only_sqlite
def test_a_processor_changes_rows_in_place_only_if_no_other_database_can_be_meant(batch, target, source):
    def run(name, **options):
        reader, writer = SqlReader(sa.select(orders), **options), TableWriter("orders", upsert=True)
        step = Chunk("s", reader=reader, processor=lambda row: row | {"name": name}, writer=writer, database=source.url)
        return batch.job(name, step).run()

    assert "give SqlReader the same database= as the step" in str(run("unclear").error)
    assert rows_of(source) == ROWS

    assert run("named", database=source.url).counts.written == 6
    orders.drop(target)
    assert run("only").counts.written == 6
    assert {row[1] for row in rows_of(source)} == {"only"}


@only_sqlite
def test_objects_of_another_database_are_copied_or_refused(batch, target, source):
    execute(target, "INSERT INTO orders (id, name) VALUES " + ", ".join(f"({row[0]}, 'old')" for row in ROWS))
    reader = SqlReader(sa.select(Order), database=source.url)
    for name, writer in {"orm": OrmWriter(merge=True), "own": lambda items, ctx: ctx.session.merge(items[0])}.items():
        error = batch.job(name, Chunk("copy", reader=reader, writer=writer)).run().error
        assert "Copy such objects with TableWriter(Order, upsert=True)" in str(error)

    batch.job("copy", Chunk("copy", reader=reader, writer=TableWriter(Order, upsert=True))).run()
    assert rows_of(target) == ROWS


@only_sqlite
def test_the_steps_writes_move_rows_only_in_its_own_database(batch, target, source):
    def shift(items, ctx):
        ctx.connection.execute(orders.update().values(day=date(2026, 1, 5)))

    select = sa.select(orders).order_by(orders.c.day)
    fill(target.url)
    other = Chunk("shift", reader=SqlReader(select, database=source.url), writer=shift, size=2)
    assert batch.job("other", other).run().counts.read == 6

    execute(target, "DELETE FROM orders")
    fill(target.url)
    own = Chunk("shift", reader=SqlReader(select, database=target.url), writer=shift, size=2)
    assert "could then be read twice" in str(batch.job("own", own).run().error)


@only_sqlite
def test_each_partition_may_read_a_database_of_its_own(batch, target, source, tmp_path):
    execute(source, "DELETE FROM orders WHERE id > 9")
    execute(second := fill(f"sqlite:///{tmp_path / 'second.sqlite3'}"), "DELETE FROM orders WHERE id <= 9")
    urls = {"a": source.url, "b": second.url}
    reader = SqlReader(sa.select(orders), database=lambda ctx: urls[ctx.partition_name])
    step = Chunk("copy", reader=reader, writer=TableWriter("orders"))
    batch.job("copy", Partitioned(step, lambda ctx, grid_size: {name: {} for name in urls})).run()
    assert rows_of(target) == ROWS


@only_sqlite
def test_a_restart_refuses_another_source_and_a_missing_file_is_not_created(batch, target, source, tmp_path):
    urls = [source.url]
    reader = SqlReader(sa.select(orders), database=lambda ctx: urls[-1])
    job = batch.job("copy", Chunk("copy", reader=reader, writer=TableWriter("orders"), size=2))
    execute(target, "INSERT INTO orders (id) VALUES (16)")
    assert job.run().counts.written == 2

    urls.append(f"sqlite:///{tmp_path / 'other.sqlite3'}")
    assert "the file exists and is readable" in str(job.run().error)
    assert not (tmp_path / "other.sqlite3").exists()
    fill(urls[-1])
    assert "began reading the SQLite database source #1.sqlite3, but would now read" in str(job.run().error)

    urls.pop()
    execute(target, "DELETE FROM orders WHERE id = 16")
    assert job.run().status == "COMPLETED"
    assert rows_of(target) == ROWS
    with closing(sqlite3.connect(source.url.database)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_database_that_would_be_stored_or_is_no_url_is_refused(source):
    with pytest.raises(DefinitionError, match="passwords included"):
        SqlReader(sa.select(orders), database=Param("url"))
    with pytest.raises(DefinitionError, match=r"give engine\.url"):
        SqlReader(sa.select(orders), database=source)


@pytest.mark.parametrize("way", ["dicts", "objects", "attributes", "own reader"])
def test_a_string_in_a_json_column_stays_a_string(batch, database_url, tmp_path, way):
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("body", sa.JSON)
    notes = sa.Table("notes", sa.MetaData(), *columns)
    rows = list(enumerate(["12", '{"a": 1}', "vip", "", 12, {"a": 1}], 1))
    source = sa.create_engine(url := f"sqlite:///{tmp_path / 'notes.sqlite3'}", poolclass=sa.NullPool)
    with source.begin() as connection:
        notes.create(connection)
        connection.execute(notes.insert().values(rows))
    batch.repository.transact(lambda tx: notes.create(tx.connection))

    orm.registry().map_imperatively(note := type("Note", (), {}), notes)
    reader = SqlReader(sa.select(notes if way == "dicts" else note), database=url)

    options = {} if way in ("dicts", "objects") else {"processor": lambda each: {"id": each.id, "body": each.body}}
    if way == "own reader":
        with orm.Session(source) as session:
            loaded = session.scalars(sa.select(note)).all()
        reader, options["resume"] = (lambda ctx: loaded), "count"

    execution = batch.job("copy", Chunk("copy", reader, TableWriter("notes"), **options)).run()

    assert execution.status == "COMPLETED", execution.error
    with batch.repository.read() as connection:
        assert connection.execute(sa.select(notes).order_by(notes.c.id)).all() == rows
