"""`ArrowSqlReader` gives the rows of `SqlReader`, whether a page is read by column or by row."""

import enum
import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
import sqlalchemy as sa
from pyarrow import parquet

from batch_celery import Chunk, Partitioned, Skip
from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import BadRecord, CsvWriter, SqlReader
from batch_celery.items.arrow import ArrowSqlReader, ParquetWriter
from batch_celery.model import codec
from tests.items.owners import Owner, execute

on_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


class Colour(enum.Enum):
    RED = "=red"


NOON = datetime(2026, 10, 25, 12)
PLAIN = {
    "whole": (sa.BigInteger, [0, -(2**63), 2**63 - 1]),
    "amount": (sa.Numeric(12, 2), [Decimal("0.00"), Decimal("-0.01"), Decimal("9999999999.99")]),
    "ratio": (sa.Double, [0.1, 1.0, -1e-300, 1e22]),
    "flag": (sa.Boolean, [True, False]),
    "note": (sa.Text, ["", " ", "NULL", "\\N", 'a,"b"', "a\r\nb", "é中", "=1+1", "%s", "\x1f", "\x1e"]),
    "code": (sa.CHAR(3), ["a", "abc"]),
    "kind": (sa.Enum("a", "b", name="kind"), ["a", "b"]),
    "day": (sa.Date, [date(1000, 1, 1), date(9999, 12, 31)]),
    "local": (sa.DateTime, [NOON, NOON.replace(microsecond=120)]),
    "moment": (sa.DateTime(timezone=True), [NOON.replace(hour=hour, minute=30, tzinfo=UTC) for hour in (0, 1)]),
    "token": (sa.Uuid, [uuid.UUID(int=7), uuid.UUID(int=2**127)]),
}
OTHER = {
    "colour": (sa.Enum(Colour), [Colour.RED]),
    "digits": (sa.Uuid(native_uuid=False), [uuid.UUID(int=7)]),
    "clock": (sa.Time, [time(1, 2, 3)]),
    "span": (sa.Interval, [timedelta(1, 2)]),
    "blob": (sa.LargeBinary, [b"", b"\0\xff"]),
    "data": (sa.JSON, [{"a": [1, "é"]}, [], 1.5]),
}


def filled(db, columns, count=40):
    own = [sa.Column(name, kind) for name, (kind, _) in columns.items()]
    table, rng = (
        sa.Table("samples", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), *own),
        random.Random(1),
    )
    with db.begin() as connection:
        table.create(connection)
        rows = [{name: rng.choice([*values, None]) for name, (_, values) in columns.items()} for _ in range(count)]
        connection.execute(table.insert(), [row | {"id": n} for n, row in enumerate(rows, 1)])
    return table


def read(db, reader, size):
    """The batches, and the origins of their rows. There is a restart after every second batch."""
    batches, origins, checkpoint = [], [], None
    while True:
        opened = Owner(db).open(reader, checkpoint)
        chunk = list(filter(None, [opened.read_batch(size), opened.read_batch(size)]))
        if not chunk:
            return pa.Table.from_batches(batches), origins
        batches += chunk
        origins += map(opened.locate, range(sum(map(len, chunk))))
        checkpoint = codec.loads(codec.dumps(opened.checkpoint()))


def read_rows(db, reader):
    opened, rows = Owner(db).open(reader), []
    opened.read_into(rows, 1000)
    return rows, list(map(opened.locate, range(len(rows))))


def as_csv(path, items):
    writer = Owner().open(CsvWriter(path))
    writer.write(items)
    writer.finish()
    writer.close()
    return path.read_bytes()


def test_every_type_gives_the_csv_of_its_rows(db, tmp_path):
    table = filled(db, PLAIN | OTHER)
    plain, c = sa.select(table.c["id", *PLAIN]), table.c
    for select in [
        sa.select(table),
        plain,
        sa.select(c.id, c.digits),
        plain.where(c.note != "%", c.day.is_not(None), c.token.is_not(None)).order_by(c.day.desc(), c.token),
        sa.select(c.note).where(c.local.is_not(None)).order_by(c.local),
        sa.select(c.day, sa.func.count(), sa.func.sum(c.id)).where(c.day.is_not(None)).group_by(c.day),
    ]:
        rows, origins = read_rows(db, SqlReader(select))
        found = read(db, ArrowSqlReader(select, page_size=4), 3)
        assert as_csv(tmp_path / "batches", found[0]) == as_csv(tmp_path / "rows", rows)
        assert found[1] == origins
        if "note" in rows[0]:  # CSV does not tell NULL from empty text.
            assert found[0]["note"].to_pylist() == [row["note"] for row in rows]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize("style", ["ISO", "German"])
def test_the_session_and_the_real_types_change_no_value(postgres_url, driver, style):
    options = {"options": f"-c TimeZone=Europe/Paris -c DateStyle={style}"}
    url = sa.make_url(postgres_url).set(drivername=f"postgresql+{driver}")
    db = sa.create_engine(url, connect_args=options, poolclass=sa.NullPool)
    # psycopg reads a time with an offset only in the ISO style.
    names = ["amount", "ratio", "day", "local", *(["moment"] if style == "ISO" else [])]
    table = filled(db, {name: PLAIN[name] for name in names} | {"whole": (sa.Integer, [1, 2])})
    execute(
        db, "ALTER TABLE samples ALTER whole TYPE numeric(5, 2)", "UPDATE samples SET ratio = '-Infinity' WHERE id = 1"
    )

    rows, _ = read_rows(db, SqlReader(sa.select(table)))
    wanted = [row | {"moment": row["moment"].astimezone(UTC)} if row.get("moment") else row for row in rows]
    assert read(db, ArrowSqlReader(sa.select(table), page_size=9), 9)[0].to_pylist() == wanted


@on_postgresql
def test_plain_columns_are_fetched_whole_unless_a_value_is_large(db):
    table, fetched = filled(db, PLAIN | {"note": (sa.Text, ["", "a"])}), []
    sa.event.listen(db, "after_cursor_execute", lambda _, cursor, *rest: fetched.append(cursor.rowcount))
    reader = ArrowSqlReader(sa.select(table))
    assert len(Owner(db).open(reader).read_batch(100)) == 40
    assert max(fetched) == 1

    execute(db, "UPDATE samples SET note = repeat('x', 1000000)")
    assert 0 < Owner(db).open(reader).read_batch(100).nbytes < 20e6


@on_postgresql
def test_a_value_that_does_not_fit_is_a_bad_record(batch, db, tmp_path):
    execute(
        db,
        "CREATE TABLE samples (id int PRIMARY KEY, amount numeric)",
        f"INSERT INTO samples VALUES (1, 1), (2, 'NaN'), (3, 1.005), (4, 1000), (5, 1.5), (6, {2**128 + 1}), (7, NULL)",
    )
    table = sa.Table("samples", sa.MetaData(), autoload_with=db)
    with pytest.raises(DefinitionError, match=r"column 'amount'.* cast\(\.\.\., Numeric"):
        Owner(db).open(ArrowSqlReader(sa.select(table)))

    select = sa.select(table.c.id, sa.type_coerce(table.c.amount, sa.Numeric(5, 2)))
    for size in 1, 9:
        writer, skip = ParquetWriter(tmp_path / "out"), Skip(BadRecord, limit=4)
        step = Chunk("export", reader=ArrowSqlReader(select, page_size=size), writer=writer, skip=skip)
        execution = batch.job(f"job{size}", step).run()
        assert [skip.source for skip in execution.skips()] == [f"samples.id={n}" for n in (2, 3, 4, 6)]
        assert parquet.read_table(writer.path)["amount"].to_pylist() == [1, Decimal("1.5"), None]


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_a_reflected_double_keeps_all_of_its_digits(db):
    execute(db, "CREATE TABLE samples (id int PRIMARY KEY, ratio double)", "INSERT INTO samples VALUES (1, 1e-300)")
    reader = ArrowSqlReader(sa.select(sa.Table("samples", sa.MetaData(), autoload_with=db)))
    assert read(db, reader, 9)[0].to_pylist() == [{"id": 1, "ratio": 1e-300}]


def test_a_key_that_repeats_is_refused(db):
    execute(db, "CREATE TABLE twins (id int)", "INSERT INTO twins VALUES (1), (2), (2)")
    table = sa.Table("twins", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
    with pytest.raises(InputError, match="not unique"):
        read(db, ArrowSqlReader(sa.select(table), page_size=2), 2)


@on_postgresql
@pytest.mark.parametrize("change", [{"id": sa.column("id") + 100}, {"day": date(2026, 1, 3)}])
def test_a_row_that_the_job_moves_ahead_fails_the_chunk(batch, db, change):
    table = filled(db, {"day": (sa.Date, [date(2026, 1, 1)])}, 9)
    execute(db, "UPDATE samples SET day = '2026-01-01'", "UPDATE samples SET id = 999, day = '2027-01-01' WHERE id = 9")

    def move(rows, ctx):
        ctx.connection.execute(table.update().where(table.c.id == rows["id"][0].as_py()).values(change))

    step = Chunk("move", reader=ArrowSqlReader(sa.select(table), key=list(change)), writer=move, size=3)
    assert "read twice" in str(batch.job("job", step).run().error)


@on_postgresql
def test_partitions_of_another_database_merge_in_order(sqlite_batch, db, database_url, tmp_path):
    table = filled(db, {"note": PLAIN["note"]})
    reader, path = ArrowSqlReader(sa.select(table), database=database_url), tmp_path / "out.parquet"
    step = Chunk("export", reader=reader, writer=ParquetWriter(path, merge=True))
    assert sqlite_batch.job("job", Partitioned(step, grid_size=3)).run().status == "COMPLETED"
    assert parquet.read_table(path).to_pylist() == read_rows(db, SqlReader(sa.select(table)))[0]
