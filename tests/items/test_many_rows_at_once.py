"""A chunk that is written with few statements must have the effect of writing its items one by one."""

import itertools
import random
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Skip, Status
from batch_celery.db import rejections
from batch_celery.items import TableWriter
from tests.items.owners import Owner, execute, query, write

on_postgres = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
on_mariadb = pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
on_servers = pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)

TEXTS = ["", " a ", "NULL", "\\N", "\\", "\\'", "it's", '"q"', "{a,b}", "),(", "a\tb\r\n\x1a", "%s 5% :x", "中文 🙂 ¥"]
MOMENTS = [datetime(2026, 2, 1), datetime(1001, 2, 3, 4, 5, 6, 7), datetime(2026, 2, 1, 1, tzinfo=UTC)]
NUMBERS = [Decimal(each) for each in ("0", "-1.50", "1E+3", "1E-9", "12345678901234567890.123456789")]
HALFWAY = 1 + 2**-24  # Between two floats of 4 bytes, of which 1.0 is the even one.
FLOATS = [0.0, 0.1 + 0.2, -1e-300, 1e22, 5.0]
COMMON = {
    "text": TEXTS,
    "varchar(20)": TEXTS,
    "char(20)": TEXTS,
    "bigint": [0, -(2**63), 2**63 - 1],
    "numeric(40, 10)": NUMBERS,
    "double precision": FLOATS,
    "boolean": [True, False],
    "date": [date(1001, 1, 1), date(9999, 12, 31)],
    "time(6)": [time(0), time(23, 59, 59, 1)],
    "json": [{"a": TEXTS}, [], 1.5],
    "uuid": [uuid.UUID("12345678-1234-4678-9234-567812345678")],
}
VALUES = {
    "mysql": COMMON | {"datetime(6)": MOMENTS, "varchar(30)": ["a\0b"], "enum('a', 'b''c')": ["a", "b'c"]},
    "postgresql": COMMON
    | {
        "numeric": [*NUMBERS, Decimal("NaN"), Decimal("-Infinity")],
        "float8": [float("nan"), float("inf"), -float("inf")],
        "real": [0.1, 1e-30, HALFWAY],
        "timestamp": MOMENTS,
        "timestamptz": [*MOMENTS, datetime(2026, 2, 1, tzinfo=timezone(timedelta(hours=-3, minutes=-30)))],
        "interval": [timedelta(-1, 2, 3)],
        "bytea": [b"", b'\0\\"\xff'],
        "jsonb": [{"a": TEXTS}],
        "text[]": [[], [*TEXTS, None]],
        "inet": ["10.0.0.1"],
        "bit(3)": ["101"],
        '"a: 5% mood"': ["so so"],
    },
}


def rows_sent_singly(db):
    """Collects the rows that go to the driver as parameters, which is the slow way."""
    rows = []

    def note(connection, cursor, statement, parameters, context, many):
        if statement.startswith("INSERT") and parameters:
            rows.extend(parameters if many else [parameters])

    sa.event.listen(db, "before_cursor_execute", note)
    return rows


def outcome(db, writer, chunks, *, setting=None, select="SELECT * FROM t ORDER BY id"):
    """The rows after writing the chunks, or the class of the error. Nothing is committed."""
    with db.connect() as connection:
        if setting:
            connection.exec_driver_sql(setting)
        opened = Owner(db, connection=connection).open(writer)
        try:
            for chunk in chunks:
                opened.write(chunk)
        except sa.exc.DBAPIError as error:
            return type(error)
        rows = connection.exec_driver_sql(select)
        # As text, NaN equals NaN. psycopg2 gives bytes as a memoryview.
        return repr([[bytes(each) if isinstance(each, memoryview) else each for each in row] for row in rows])


def same_outcome(db, items, *, upsert=True, table="t", **options):
    at_once = outcome(db, TableWriter(table, upsert=upsert), [items], **options)
    assert at_once == outcome(db, TableWriter(table, upsert=upsert), [[item] for item in items], **options)
    return at_once


@on_servers
def test_awkward_values_and_repeated_keys_are_stored_as_one_by_one(db):
    is_postgres, chance = db.name == "postgresql", random.Random(1)
    values = {f"c{number}": each for number, each in enumerate(VALUES[db.name].values())}
    columns = ", ".join(f"{name} {kind}" for name, kind in zip(values, VALUES[db.name], strict=True))
    if is_postgres:
        execute(db, """CREATE TYPE "a: 5% mood" AS ENUM ('so so')""")
    execute(db, f"CREATE TABLE t (id int PRIMARY KEY, {columns})", "INSERT INTO t (id) VALUES (1), (2), (3)")
    singly = rows_sent_singly(db)
    modes = ["SET sql_mode = 'STRICT_ALL_TABLES'", "SET sql_mode = 'STRICT_ALL_TABLES,NO_BACKSLASH_ESCAPES'"]
    cases = [("SET TIME ZONE 'Asia/Tokyo'", True)] if is_postgres else itertools.product(modes, [True, False])
    for (setting, upsert), nulls in itertools.product(cases, [[], [None]]):
        ids = [*range(1, 21), *range(30, 10, -1), *range(5, 25)] if upsert else range(4, 40)
        items = [{"id": n} | {name: chance.choice([*each, *nulls]) for name, each in values.items()} for n in ids]
        singly.clear()
        assert isinstance(same_outcome(db, items, upsert=upsert, setting=setting), str)
        assert len(singly) == len(items)  # Only those that were written one by one.


@on_postgres
def test_a_value_is_stored_alike_by_copy_by_arrays_and_as_a_parameter(db):
    execute(db, "CREATE TABLE t (id int PRIMARY KEY, down real, up real, n numeric)")
    items = [{"id": n, "down": HALFWAY, "up": 1 + 3 * 2**-24, "n": Decimal("Infinity")} for n in range(10)]
    for options in ({}, {"upsert": True}, {"copy": False}):
        stored = outcome(db, TableWriter("t", **options), [items], select="SELECT DISTINCT down, up, n FROM t")
        assert stored == "[[1.0, 1.0000002, Decimal('Infinity')]]"


@on_postgres
def test_an_onupdate_that_reads_the_table_sees_the_rows_before_it(db):
    execute(db, PLAIN, "INSERT INTO t SELECT n, 0 FROM generate_series(1, 10) n")
    version = sa.Column("n", sa.Integer, onupdate=sa.text("(SELECT max(n) + 1 FROM t)"))
    table = sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("note"), version)
    write(db, TableWriter(table, upsert=True), [{"id": n, "note": "new"} for n in range(1, 11)])
    assert query(db, "SELECT id, n FROM t ORDER BY id") == [(n, n) for n in range(1, 11)]


@on_servers
def test_percent_signs_in_names_and_the_apps_listeners_and_options_do_no_harm(db):
    name = '"5% off"' if db.name == "postgresql" else "`5% off`"
    execute(db, f"CREATE TABLE t (id int PRIMARY KEY, n int, {name} int)")

    @sa.event.listens_for(db, "before_cursor_execute", retval=True)
    def trace(connection, cursor, statement, parameters, context, many):
        return f"{statement} /* route=a%%20b */", parameters

    engine = db.execution_options(no_parameters=True)
    for upsert, values in [(False, {"n": 1, "5% off": 1}), (True, {"n": 2}), (True, {"5% off": 3})]:
        write(engine, TableWriter("t", upsert=upsert), [{"id": n} | values for n in range(1, 11)])
    assert query(db, "SELECT * FROM t ORDER BY id") == [(n, 2, 3) for n in range(1, 11)]


@on_servers
def test_a_default_fills_only_new_rows_and_onupdate_only_old_ones(db):
    counter = itertools.count(100)
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("number", sa.Integer, default=lambda: next(counter)),
        sa.Column("state", sa.String(9), default="new", onupdate=sa.literal_column("'changed'")),
        sa.Column("the (name)", sa.String(9), key="name"),
        sa.Column("origin", sa.String(9), server_default="server"),
    )
    table.create(db)
    for count in (2, 20):  # Too few for one statement, and enough.
        execute(db, "DELETE FROM t", "INSERT INTO t VALUES (1, 0, 'old', 'a', 'hand')")
        first = next(counter) + 1
        write(db, TableWriter(table, upsert=True), [{"name": "b", "id": n + 1} for n in range(count)])
        new = [(n + 1, first + n, "new", "b", "server") for n in range(1, count)]
        assert query(db, "SELECT * FROM t ORDER BY id") == [(1, 0, "changed", "b", "hand"), *new]


@on_servers
@pytest.mark.parametrize("upsert", [True, False])
def test_the_rejected_rows_of_a_chunk_are_found(db, batch, upsert):
    execute(db, "CREATE TABLE t (id int PRIMARY KEY, code varchar(3) NOT NULL, n smallint CHECK (n > 0))")
    bad = {7: {"code": "long"}, 30: {"code": None}, 31: {"n": 0}, 55: {"n": 2**15}, 70: {"code": "\ud800"}}
    items = [{"id": n, "code": "a", "n": 1} | bad.get(n, {}) for n in range(1, 101)]
    skip = Skip(sa.exc.IntegrityError, sa.exc.DataError, limit=5)
    step = Chunk("load", reader=lambda ctx: items, resume="count", writer=TableWriter("t", upsert=upsert), skip=skip)
    execution = batch.job("load", step).run()
    assert (execution.status, [each.position for each in execution.skips()]) == (Status.COMPLETED, list(bad))
    assert query(db, "SELECT id FROM t ORDER BY id") == [(n,) for n in range(1, 101) if n not in bad]


@on_postgres
def test_a_row_that_is_rejected_while_later_ones_are_on_their_way_logs_no_warning(db, batch, caplog):
    execute(db, "CREATE TABLE t (id int PRIMARY KEY, n int CHECK (n > 0))")
    items = [{"id": n, "n": n} for n in range(10_000)]
    writer, skip = TableWriter("t", upsert=True), Skip(sa.exc.IntegrityError, limit=1)
    step = Chunk("load", reader=lambda ctx: items, resume="count", writer=writer, skip=skip, size=len(items))
    execution = batch.job("load", step).run()
    assert (execution.counts.written, [each.position for each in execution.skips()]) == (9_999, [1])
    assert [record.getMessage() for record in caplog.records if record.name.startswith("psycopg")] == []


def trigger(when, body, volatility="VOLATILE"):
    return [
        f"CREATE FUNCTION f() RETURNS trigger {volatility} LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$",
        f"CREATE TRIGGER f {when} EXECUTE FUNCTION f()",
    ]


PLAIN = "CREATE TABLE t (id int PRIMARY KEY, n int, note text)"
PARTITIONED = [f"{PLAIN} PARTITION BY RANGE (id)", "CREATE TABLE part PARTITION OF t DEFAULT"]
COUNT = "(SELECT count(*) FROM t)"
COUNTER = f"CREATE FUNCTION counted() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT {COUNT}'"
LOG = f"INSERT INTO log VALUES ({COUNT})"
SHIFTED = ["INSERT INTO t SELECT n, n FROM generate_series(1, 10) n"]
# For each: the SQL that makes the table, and whether it takes many rows with a statement.
TABLES = {
    "partitioned": (PARTITIONED, True),
    "generated": ([PLAIN, "ALTER TABLE t ADD twice int GENERATED ALWAYS AS (2 * n) STORED"], True),
    "identity": ([PLAIN, "ALTER TABLE t ALTER id ADD GENERATED ALWAYS AS IDENTITY"], True),
    "before_trigger": ([PLAIN, *trigger("BEFORE INSERT ON t FOR EACH ROW", f"NEW.note = {COUNT}")], True),
    "keys_made_equal": ([PLAIN, *trigger("BEFORE INSERT ON t FOR EACH ROW", f"{LOG}; NEW.id = NEW.id / 2")], False),
    "stable_trigger": ([PLAIN, *trigger("BEFORE INSERT ON t FOR EACH ROW", f"NEW.note = {COUNT}", "STABLE")], False),
    "after_trigger": ([*PARTITIONED, *trigger("AFTER INSERT ON part FOR EACH ROW", LOG)], False),
    "statement_trigger": ([PLAIN, *trigger("BEFORE UPDATE ON t", LOG)], False),
    "stable_default": ([PLAIN, COUNTER, "ALTER TABLE t ALTER note SET DEFAULT counted()"], False),
    "refers_to_itself": ([PLAIN, "ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES t"], False),
    "deferrable": ([PLAIN, "ALTER TABLE t ADD UNIQUE (n) DEFERRABLE", *SHIFTED], False),
    "referred_to": (
        [*PARTITIONED, "ALTER TABLE part ADD UNIQUE (n)", "CREATE TABLE c (n int REFERENCES part (n))"],
        False,
    ),
    "interval_of_days": ([PLAIN.replace("n int", "n interval day")], False),
    "domain": (["CREATE DOMAIN digit AS varchar(1)", PLAIN.replace("n int", "n digit")], False),
}


@on_postgres
@pytest.mark.parametrize("upsert", [False, True])
def test_a_bare_number_counts_in_the_unit_of_its_interval_column(db, upsert):
    execute(db, "CREATE TABLE t (id int PRIMARY KEY, days interval day)")
    stored = outcome(db, TableWriter("t", upsert=upsert), [[{"id": 1, "days": "2"}]], select="SELECT days::text FROM t")
    assert stored == "[['2 days']]"


@on_postgres
@pytest.mark.parametrize("name", TABLES)
def test_an_upsert_applies_rows_in_order_whatever_the_table_does(db, name):
    statements, is_fast = TABLES[name]
    execute(db, "CREATE TABLE log (seen int)", *statements)
    rejections.watch(db)
    singly = rows_sent_singly(db)
    items = [{"id": n, "n": str(n % 10 + 1)} for n in range(1, 11)]
    select = "SELECT *, ARRAY(SELECT seen FROM log) FROM t ORDER BY id"
    at_once = outcome(db, TableWriter("t", upsert=True), [items], select=select)
    assert bool(singly) != is_fast
    assert at_once == outcome(db, TableWriter("t", upsert=True), [[item] for item in items], select=select)


@on_postgres
def test_keys_that_only_the_database_finds_equal_are_applied_in_order(db):
    execute(db, "CREATE TABLE t (id char(5) PRIMARY KEY, n int)")
    items = [{"id": str(n), "n": 1} for n in range(2500)]
    items[2200] = {"id": "2100 ", "n": 2}
    write(db, TableWriter("t", upsert=True), items)
    assert query(db, "SELECT n, count(*), max(id) FROM t GROUP BY n ORDER BY n") == [
        (1, 2498, "999  "),
        (2, 1, "2100 "),
    ]


@on_postgres
def test_an_upsert_works_outside_a_transaction_and_in_a_translated_schema(db):
    execute(db, "CREATE SCHEMA tenant", "CREATE TABLE tenant.t (id int PRIMARY KEY, n int)")
    table = sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("n", sa.Integer))
    for number, level in enumerate(["READ COMMITTED", "AUTOCOMMIT"]):
        engine = db.execution_options(isolation_level=level, schema_translate_map={None: "tenant"})
        write(engine, TableWriter(table, upsert=True), [{"id": n, "n": number} for n in range(20)])
        assert query(db, "SELECT n, count(*) FROM tenant.t GROUP BY n") == [(number, 20)]


@on_mariadb
def test_no_statement_is_larger_than_a_packet(db):
    execute(db, "CREATE TABLE t (id int PRIMARY KEY, body mediumtext)")
    sa.event.listen(db, "checkout", lambda raw, *_: setattr(raw, "max_packet", 5000))
    items = [{"id": n, "body": "é" * (2300 if n % 7 == 0 else 100)} for n in range(1, 41)]
    sizes = []
    with db.begin() as connection:
        writer, raw = Owner(db, connection=connection).open(TableWriter("t")), connection.connection.dbapi_connection
        send = raw.query
        raw.query = lambda statement: (sizes.append(len(statement)), send(statement))[1]
        writer.write(items)
    assert 4600 < max(sizes) < 5000
    assert query(db, "SELECT * FROM t ORDER BY id") == [tuple(item.values()) for item in items]
