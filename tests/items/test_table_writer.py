import enum
import itertools
import uuid
from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.dialects import postgresql

from batch_celery.db import rejections
from batch_celery.errors import DefinitionError, InputError, StepError
from batch_celery.items import TableWriter, UnfitValue
from tests.items.owners import Owner, execute, query, write

on_postgres = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
ID = uuid.UUID("12345678-1234-4678-9234-567812345678")
EAST = timezone(timedelta(hours=2))
AWKWARD = ["", " ", "\\N", "\\.", "NULL", "a\tb", "a\nb\r\n", "back\\slash\\", '"quoted", 100%s', "中文 🙂"]


class Colour(enum.Enum):
    RED = "r"
    BLUE = "b"


def create(db, *columns, name="t"):
    table = sa.Table(name, sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), *columns)
    table.create(db)
    return table


def stored(db, table, *names):
    return query(db, sa.select(*(table.c[name] for name in names) if names else table.c).order_by(table.c.id))


def statements(db):
    seen = []
    sa.event.listen(db, "before_cursor_execute", lambda *arguments: seen.append(arguments[2].split()[0]))
    return seen


def typed_table(db):
    kinds = {
        "text": sa.String(40),
        "whole": sa.BigInteger,
        "money": sa.Numeric(12, 2),
        "real": sa.Double,
        "flag": sa.Boolean,
        "day": sa.Date,
        "moment": sa.DateTime,
        "clock": sa.Time,
        "uid": sa.Uuid,
        "document": sa.JSON(none_as_null=True),
        "colour": sa.Enum(Colour),
        "blob": sa.LargeBinary,
    }
    return create(db, *(sa.Column(name, kind) for name, kind in kinds.items()))


# For each column: what is given, and what is stored.
FITTING = {
    "text": [*((text, text) for text in AWKWARD), (7, "7"), (Decimal("1E+2"), "100"), (Colour.RED, "r")],
    "whole": [(2**62, 2**62), ("-12", -12), (" 12 ", 12), (3.0, 3), (Decimal(4), 4), (True, 1), ("", None)],
    "money": [(Decimal("1.10"), Decimal("1.10")), ("2.5000", Decimal("2.5")), (0.1, Decimal("0.1")), (" ", None)],
    "real": [(0.1 + 0.2, 0.1 + 0.2), ("1.5", 1.5), (Decimal("0.25"), 0.25), (2, 2.0)],
    "flag": [(True, True), (False, False), ("no", False), ("TRUE", True), (1, True)],
    "day": [(date(2026, 2, 1), date(2026, 2, 1)), ("2026-02-01", date(2026, 2, 1)), ("", None)],
    "moment": [
        (datetime(2026, 2, 1, 10, 30), datetime(2026, 2, 1, 10, 30)),
        (datetime(2026, 2, 1, 10, 30, tzinfo=EAST), datetime(2026, 2, 1, 8, 30)),
        ("2026-02-01T10:30:00+02:00", datetime(2026, 2, 1, 8, 30)),
        (date(2026, 2, 1), datetime(2026, 2, 1)),
    ],
    "clock": [(time(0), time(0)), ("23:59:01", time(23, 59, 1))],
    "uid": [(ID, ID), (str(ID), ID)],
    "document": [({"a": ["\t\\", None]}, {"a": ["\t\\", None]}), ([], []), ('{"b": 1}', {"b": 1}), ("", None)],
    "colour": [(Colour.RED, Colour.RED), ("BLUE", Colour.BLUE), ("r", Colour.RED), ("", None)],
    "blob": [(b"\x00\\\n\xff", b"\x00\\\n\xff"), (b"", b"")],
}


def test_every_database_and_path_stores_the_same_values(db):
    table = typed_table(db)
    for copy, (name, pairs) in itertools.product([True, False], FITTING.items()):
        pairs = [*pairs, (None, None)]
        items = [{name: given} for given, _ in pairs]
        with db.connect() as connection:
            writer = Owner(db, connection=connection).open(TableWriter(table, copy=copy))
            # A column of one type takes another path than a mixed one.
            for chunk in [items, *([item] for item in items), *([item, items[-1]] for item in items)]:
                writer.write(chunk)
            found = connection.scalars(sa.select(table.c[name]).order_by(table.c.id)).all()
        wanted = [value for _, value in pairs]
        assert found == [*wanted, *wanted, *(each for value in wanted for each in (value, None))], name


def test_a_table_given_by_name_stores_what_the_declared_one_reads(db):
    table = typed_table(db)
    item = {"text": "", "money": "1.50", "flag": "yes", "day": "2026-02-01", "uid": ID, "document": {"a": 1}}
    write(db, TableWriter("t"), [item | {"colour": "RED"}, dict.fromkeys(item)])
    assert stored(db, table, *item) == [("", Decimal("1.5"), True, date(2026, 2, 1), ID, {"a": 1}), (None,) * 6]
    assert query(db, "SELECT count(document) FROM t") == [(1,)]


def test_a_value_that_does_not_fit_is_refused_with_its_column_and_place(db):
    table = typed_table(db)
    unfit = {
        "day": ["2026-02-30", datetime(2026, 2, 1, 10), 20260201],
        "whole": [1.5, "1.5", "1_0", float("nan"), "x"],
        "money": ["1.2345", "abc", date(2026, 1, 1)],
        "flag": ["maybe", 0.5],
        "text": [b"bytes", object()],
        "document": ["not json", '{"a": 1.10000000000000000001}', "1e999"],
        "blob": ["text"],
        "colour": ["GREEN"],
    }
    for name, values in unfit.items():
        for value in values:
            with pytest.raises(UnfitValue, match=f"Column '{name}' of 't'") as caught:
                write(db, TableWriter(table), [{"id": 1}, {name: None}, {name: value}])
            assert caught.value.index == 2
    assert stored(db, table) == []


def test_a_computed_amount_is_rounded_alike_everywhere(db):
    write(db, TableWriter(typed_table(db)), [{"money": Decimal(text)} for text in ("0.125", "-0.005", "0.004")])
    assert query(db, "SELECT round(money * 1000) FROM t ORDER BY id") == [(130,), (-10,), (0,)]


def test_options_settle_the_spelling_of_dates_and_numbers(db):
    table = typed_table(db)
    write(db, TableWriter("t", date_format="%d/%m/%Y", decimal=","), [{"day": "01/02/2026", "money": "1.234,5"}])
    assert stored(db, table, "day", "money") == [(date(2026, 2, 1), Decimal("1234.5"))]


@pytest.mark.parametrize("database_url", ["sqlite", "mysql"], indirect=True)
def test_a_number_that_the_database_cannot_hold_is_refused(db):
    table = typed_table(db)
    for item in [
        {"real": float("nan")},
        {"money": Decimal("Infinity")},
        {"whole": 2**70},
        {"money": Decimal("1234567890123456.78")},
    ]:
        with pytest.raises((ValueError, sa.exc.DataError)):
            write(db, TableWriter(table), [item])


def test_missing_keys_get_their_defaults_and_none_stays_null(db):
    counter = itertools.count(1)
    table = create(
        db,
        sa.Column("server", sa.String(9), server_default="server"),
        sa.Column("constant", sa.String(9), default="python"),
        sa.Column("called", sa.Integer, default=lambda: next(counter)),
        sa.Column("plain", sa.Integer),
    )
    items = [{"plain": 1}, {"server": None, "constant": None, "called": None}, {"id": None, "server": "x"}, {}]
    write(db, TableWriter(table), items)
    write(db, TableWriter("t"), [{"plain": 5}, {"server": None}, {"id": 50, "called": 9}])
    assert stored(db, table) == [
        (1, "server", "python", 1, 1),
        (2, None, None, None, None),
        (3, "x", "python", 2, None),
        (4, "server", "python", 3, None),
        (5, "server", None, None, 5),
        (6, None, None, None, None),
        (50, "server", None, 9, None),
    ]


def test_defaults_and_types_that_need_sqlalchemy_still_work(db):
    class Shout(sa.TypeDecorator):
        impl, cache_ok = sa.String(9), True

        def process_bind_param(self, value, dialect):
            return "".join(value).upper()

    class Trimmed(sa.TypeDecorator):
        impl, cache_ok = sa.String(9), True

        def bind_expression(self, value):
            return sa.func.trim(value)

    table = create(
        db,
        sa.Column("twice", sa.Integer, default=lambda context: context.get_current_parameters()["id"] * 2),
        sa.Column("computed", sa.Integer, default=sa.func.abs(-3)),
        sa.Column("loud", Shout),
        sa.Column("trimmed", Trimmed),
    )
    full = {"twice": 0, "computed": 0, "loud": ["a", "b"]}
    write(db, TableWriter(table), [{"id": 1, "loud": "c"}, {"id": 2, **full}, {"id": 3, "trimmed": " d ", **full}])
    assert stored(db, table) == [(1, 2, 3, "C", None), (2, 0, 0, "AB", None), (3, 0, 0, "AB", "d")]


def test_items_may_be_dataclasses_tuples_models_or_orm_objects(db):
    class Base(orm.DeclarativeBase):
        pass

    class Person(Base):
        __tablename__ = "t"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        name = orm.mapped_column("full_name", sa.String(9), default="nobody")

    @dataclass(slots=True)
    class Data:
        name: str

    class Model(pydantic.BaseModel):
        name: str = pydantic.Field(alias="Other")

    Base.metadata.create_all(db)
    items = [
        Data("a"),
        namedtuple("Row", "name")("b"),
        Model(Other="c"),
        Person(name="d"),
        Person(),
        {"Full Name": "e"},
    ]
    write(db, TableWriter(Person), items)
    assert query(db, "SELECT full_name FROM t ORDER BY id") == [(name,) for name in (*"abcd", "nobody", "e")]
    with pytest.raises(StepError, match="type list has no named values"):
        write(db, TableWriter(Person), [[1, "a"]])


def test_a_wrong_key_or_table_is_an_error_that_names_it(db):
    create(db, sa.Column("amount", sa.Integer))
    for items in ([{"amont": 1}], [{"amount": 1}, {"amont": 1}], [{"amount": 1}, {"amount": 1, "amont": None}]):
        with pytest.raises(StepError, match=r"no column 'amont' \(is it 'amount'\?\)"):
            write(db, TableWriter("t"), items)
    with pytest.raises(StepError, match="both name the column 'amount'"):
        write(db, TableWriter("t"), [{"amount": 1, "Amount": 2}])
    with pytest.raises(StepError, match="no table 'missing'"):
        write(db, TableWriter("missing"), [{}])
    assert query(db, "SELECT * FROM t") == []


def test_names_stay_names(db):
    names = ['a "b"; --', "100% (net)", "select", "x:y?"]
    table = create(db, *(sa.Column(name, sa.String(9)) for name in names), name="Odd %s table")
    write(db, TableWriter("Odd %s table"), [dict(zip(names, "abcd", strict=True))])
    assert stored(db, table) == [(1, *"abcd")]


def test_a_large_chunk_keeps_every_row_in_order(db):
    table = create(db, sa.Column("a", sa.Integer), sa.Column("b", sa.String(9), default="b"))
    for count in (100, 2050):
        execute(db, "DELETE FROM t")
        write(db, TableWriter(table), [{"a": n} for n in range(count)])
        assert stored(db, table, "a", "b") == [(n, "b") for n in range(count)]


def test_a_broken_constraint_raises_integrity_error(db):
    create(db, sa.Column("needed", sa.Integer, nullable=False))
    for items in ([{"id": 1, "needed": 1}] * 2, [{"id": 1, "needed": None}]):
        with pytest.raises(sa.exc.IntegrityError):
            write(db, TableWriter("t"), items)


@pytest.mark.parametrize("onupdate", [sa.literal_column("1"), lambda: 1], ids=["sql", "python"])
def test_an_upsert_updates_the_given_columns_and_the_last_row_wins(db, onupdate):
    table = create(
        db,
        sa.Column("a", sa.Integer),
        sa.Column("b", sa.Integer, default=7),
        sa.Column("touched", sa.Integer, onupdate=onupdate),
    )
    write(db, TableWriter(table), [{"id": 1, "a": 1, "b": 1}, {"id": 2, "a": 2, "b": 2}])
    items = [{"id": 1, "a": 10}, {"id": 3, "a": 3}, {"id": 3, "a": "30"}, {"id": 2}, {"id": 4}]
    write(db, TableWriter(table, upsert=True), items)
    assert stored(db, table) == [(1, 10, 1, 1), (2, 2, 2, None), (3, 30, 7, 1), (4, None, 7, None)]


def test_an_upsert_goes_by_its_own_key_alone(db):
    table = create(db, sa.Column("code", sa.String(9), unique=True), sa.Column("a", sa.Integer))
    write(db, TableWriter("t", upsert="code"), [{"code": "x", "a": 1}, {"code": "y", "a": 2}])
    write(db, TableWriter("t", upsert="code"), [{"code": "x", "a": 3}])
    write(db, TableWriter("t", upsert=True), [{"id": 2, "code": "z", "a": 4}, {"id": 9, "code": "w", "a": 5}])
    with pytest.raises(sa.exc.IntegrityError):
        write(db, TableWriter("t", upsert=True), [{"id": 10, "code": "x", "a": 6}])
    with pytest.raises(DefinitionError, match="unique constraint on a"):
        write(db, TableWriter("t", upsert="a"), [{"a": 1}])
    with pytest.raises(StepError, match="lacks 'code'"):
        write(db, TableWriter("t", upsert="code"), [{"a": 1}])
    assert stored(db, table) == [(1, "x", 3), (2, "z", 4), (9, "w", 5)]


@on_postgres
def test_postgresql_gets_one_copy_for_a_chunk_even_of_ragged_items(db):
    typed_table(db)
    seen = statements(db)
    write(db, TableWriter("t"), [{name: pairs[0][0]} for name, pairs in FITTING.items() if name != "colour"] * 200)
    assert (seen.count("COPY"), seen.count("INSERT")) == (1, 0)
    assert query(db, "SELECT count(*), count(money) FROM t") == [(2200, 200)]


@on_postgres
def test_copy_and_insert_agree_on_the_types_of_postgresql(db):
    execute(db, f"ALTER DATABASE {db.url.database} SET timezone = 'Asia/Tokyo'", "CREATE DOMAIN due AS date")
    db.dispose()
    values = {
        "timestamptz": [datetime(2026, 2, 1, 10, 0, 0, 5, EAST), datetime(2026, 2, 1), "2026-02-01T00:00Z"],
        "timestamp": [datetime(2026, 2, 1, 23, tzinfo=UTC)],
        "timetz": [time(1, tzinfo=EAST)],
        "interval": [timedelta(days=-1, microseconds=1), "1 day"],
        "jsonb": [{"a": "\\u0000\n"}, 1.5, True, '"text"'],
        "text[]": [AWKWARD, [], [None], '["a"]'],
        "int[]": [[1, None]],
        "inet": ["10.0.0.1"],
        "int4range": [postgresql.Range(1, 5)],
        "numeric": [Decimal("NaN"), 0.1 + 0.2, Decimal("1E-30")],
        "real": [0.1, float("inf")],
        "due": ["1 Feb 2026"],
    }
    execute(db, f"CREATE TABLE t (id serial, {', '.join(f'c{n} {kind}' for n, kind in enumerate(values))})")
    items = [{f"c{n}": value} for n, column in enumerate(values.values()) for value in column]
    for copy in (True, False):
        with db.begin() as connection:
            writer = Owner(db, connection=connection).open(TableWriter("t", copy=copy))
            for item in items:
                writer.write([item])
    rows = query(db, "SELECT (to_jsonb(t) - 'id')::text FROM t ORDER BY id")
    assert rows[: len(items)] == rows[len(items) :]
    assert query(db, "SELECT c0 FROM t WHERE id = 1") == [(values["timestamptz"][0],)]


@on_postgres
def test_copy_and_insert_raise_the_same_errors(db):
    execute(db, "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY, a varchar(2), b smallint CHECK (b > 0))")
    if db.driver == "psycopg2":
        rejections.watch(db)  # As in a job. By itself, this driver raises a plain ValueError for a NUL.
    cases = [({"a": "abc"}, "Data"), ({"a": "\0"}, "Data"), ({"b": 10**6}, "Data"), ({"b": 0}, "Integrity")]
    for copy, (item, kind) in itertools.product([True, False], [*cases, ({"id": 1}, "Programming")]):
        with pytest.raises(getattr(sa.exc, f"{kind}Error")):
            write(db, TableWriter("t", copy=copy), [item])


@on_postgres
def test_views_and_rules_are_honoured(db):
    execute(
        db,
        "CREATE TABLE t (a int); CREATE VIEW v AS SELECT * FROM t; CREATE SCHEMA s; CREATE TABLE s.ruled (a int)",
        "CREATE RULE r AS ON INSERT TO s.ruled DO INSTEAD INSERT INTO t VALUES (NEW.a)",
    )
    write(db, TableWriter("v"), [{"a": 1}])
    write(db, TableWriter("ruled", schema="s"), [{"a": 2}])
    assert query(db, "SELECT a FROM t ORDER BY a") == [(1,), (2,)]


@on_postgres
def test_a_connection_lost_during_copy_is_flagged_as_invalidated(db):
    execute(
        db,
        "CREATE FUNCTION quit() RETURNS bool AS 'SELECT pg_terminate_backend(pg_backend_pid())' LANGUAGE sql",
        "CREATE TABLE t (a int CHECK (quit()))",
    )
    with pytest.raises(sa.exc.OperationalError, match="COPY") as caught:
        write(db, TableWriter("t"), [{"a": 1}] * 5000)
    assert caught.value.connection_invalidated


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_a_timestamp_column_of_mysql_is_never_shifted(db):
    execute(db, "CREATE TABLE t (at TIMESTAMP NULL)")
    item = {"at": datetime(2026, 2, 1, tzinfo=EAST)}
    utc, tokyo = (
        sa.create_engine(db.url.update_query_dict({"init_command": f"SET time_zone='{zone}'"}), poolclass=sa.NullPool)
        for zone in ("+00:00", "+09:00")
    )
    write(utc, TableWriter("t"), [item])
    with pytest.raises(StepError, match="not in UTC"):
        write(tokyo, TableWriter("t"), [item])
    assert query(db, "SELECT UNIX_TIMESTAMP(at) FROM t") == [(item["at"].timestamp(),)]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_text_with_two_meanings_is_never_stored_or_skippable(db):
    table = typed_table(db)
    for item, option in [
        ({"money": "1.200"}, "decimal"),
        ({"money": "12,50"}, "decimal"),
        ({"day": "1/2/2026"}, "date_"),
    ]:
        with pytest.raises(InputError, match=f"Column .* Set {option}"):
            write(db, TableWriter(table), [item])
    for mark in ".,":
        write(db, TableWriter(table, decimal=mark), [{"money": "1.200"}])
    assert stored(db, table, "money") == [(Decimal("1.2"),), (1200,)]


def test_a_zero_id_or_a_long_number_is_stored_as_it_is_or_refused(db):
    table = create(db, sa.Column("n", sa.Numeric().with_variant(sa.Numeric(30), "mysql")))
    for item, refuser in [({"id": 0, "n": 1}, "mysql"), ({"id": 5, "n": "12345678901234567"}, "sqlite")]:
        if db.name == refuser:
            with pytest.raises(UnfitValue, match=r"generated id|15 digits"):
                write(db, TableWriter(table), [item])
        else:
            write(db, TableWriter(table), [item])
            assert (item["id"], Decimal(item["n"])) in stored(db, table)
