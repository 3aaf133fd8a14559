"""What a table cannot hold or take back is refused, where the database itself would say nothing."""

from datetime import UTC, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery.errors import InputError, StepError
from batch_celery.items import TableWriter, UnfitValue
from tests.items.owners import execute, query, write

on_postgres = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
on_mysql = pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
on_servers = pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)


@on_mysql
@pytest.mark.parametrize("engine", ["MyISAM", "Aria", "MEMORY"])
def test_a_table_that_cannot_roll_back_is_refused_behind_views_too(db, engine):
    execute(
        db,
        f"CREATE TABLE t (id int PRIMARY KEY) ENGINE={engine}",
        "CREATE VIEW near AS SELECT * FROM t AS alias",
        "CREATE VIEW far AS SELECT * FROM near",
    )
    for writer in (TableWriter("t"), TableWriter("t", upsert=True), TableWriter("far")):
        with pytest.raises(StepError, match=f"'t'.* uses the {engine} engine.*ALTER TABLE t ENGINE=InnoDB"):
            write(db, writer, [{"id": 1}])
    execute(db, "ALTER TABLE t ENGINE=InnoDB")
    write(db, TableWriter("far"), [{"id": 2}])
    assert query(db, "SELECT id FROM t") == [(2,)]


@on_postgres
@pytest.mark.parametrize("options", [{}, {"copy": False}, {"upsert": True}], ids=str)
def test_a_domain_is_its_base_type_with_its_length_scale_and_zone(db, options):
    bases = {"cents": "numeric(9, 2)", "code": "varchar(3)", "codes": "varchar(3)[]", "at": "timestamptz(0)"}
    bases["doc"] = "jsonb"
    execute(
        db,
        f"ALTER DATABASE {db.url.database} SET timezone = 'Asia/Tokyo'",
        *(f"CREATE DOMAIN in_{name} AS {base}; CREATE DOMAIN {name} AS in_{name}" for name, base in bases.items()),
        f"CREATE TABLE t (id serial PRIMARY KEY, many code[], {', '.join(f'{name} {name}' for name in bases)})",
    )
    db.dispose()
    moment = datetime(2026, 2, 1, tzinfo=UTC)
    item = {"cents": "1.50", "code": "abc", "codes": ["a"], "at": moment, "doc": {"a": 1}, "many": ["b"]}
    write(db, TableWriter("t", **options), [item])
    for unfit in [{"cents": "0.1234"}, {"code": "abcd"}, {"codes": ["abcd"]}, {"many": ["abcd"]}]:
        with pytest.raises(sa.exc.DataError):
            write(db, TableWriter("t", **options), [unfit])
    with pytest.raises(InputError, match="Set decimal"):
        write(db, TableWriter("t", **options), [{"cents": "1.200"}])
    stored = query(db, "SELECT cents, code, codes::text[], at, doc, many::text[] FROM t")
    assert stored == [(Decimal("1.5"), "abc", ["a"], moment, {"a": 1}, ["b"])]


@on_postgres
@pytest.mark.parametrize("copy", [True, False])
def test_arrays_money_and_bits_are_read_like_other_columns(db, copy):
    execute(db, "CREATE TABLE t (days date[], counts int[], price money, flags bit(3), hundreds numeric(5, -2))")
    for unfit in [{"counts": [[1], [1.5]]}, {"price": "1,0055"}, {"flags": "10101"}, {"hundreds": "1250"}]:
        with pytest.raises(UnfitValue, match=f"Column '{next(iter(unfit))}'") as caught:
            write(db, TableWriter("t", copy=copy, decimal=","), [dict.fromkeys(unfit), unfit])
        assert caught.value.index == 1
    item = {"days": '["01/02/2026", null]', "counts": [["1"], [2]], "price": "1,50", "flags": "101", "hundreds": "1200"}
    write(db, TableWriter("t", copy=copy, decimal=",", date_format="%d/%m/%Y"), [item, item | {"price": "$1.50"}])
    assert query(db, "SELECT t::text FROM t") == [('("{2026-02-01,NULL}","{{1},{2}}",$1.50,101,1200)',)] * 2


@on_mysql
def test_text_is_not_stored_as_the_bits_of_its_characters(db):
    execute(db, "CREATE TABLE t (flags bit(8))")
    with pytest.raises(UnfitValue, match="Give an int"):
        write(db, TableWriter("t"), [{"flags": "5"}])


@on_servers
def test_the_real_columns_scale_counts_and_not_the_declared_one(db):
    execute(db, "CREATE TABLE t (amount numeric(10))")
    declared = sa.Table("t", sa.MetaData(), sa.Column("amount", sa.Numeric))
    for items in ([{"amount": "9.99"}], [{"amount": Decimal("9.99")}], pa.table({"amount": [Decimal("9.99")]})):
        with pytest.raises(UnfitValue, match="0 decimal places"):
            write(db, TableWriter(declared), items)
    write(db, TableWriter(declared), [{"amount": Decimal("9.00")}])
    assert query(db, "SELECT amount FROM t") == [(9,)]


def test_a_float_column_changes_no_count_or_amount(db):
    execute(db, "CREATE TABLE t (small float4, big double precision)")
    unfit = [[{"big": 2**53 + 1}], [{"big": "90071992547409.93"}], pa.table({"big": [2**53 + 1]})]
    unfit += [] if db.name == "sqlite" else [[{"small": "1234567.89"}], [{"small": 16_777_217}]]
    for items in unfit:
        with pytest.raises(UnfitValue, match="a float would store"):
            write(db, TableWriter("t"), items)
    fitting = ["3.14159265358979", "6.02e23", "1234567.5", 1e7 / 3, 2**24]
    write(db, TableWriter("t"), [{"small": each, "big": each} for each in fitting])
    assert query(db, "SELECT big FROM t") == [(float(each),) for each in fitting]


@on_servers
def test_a_fraction_of_a_second_never_moves_a_day_or_joins_two_keys(db):
    execute(db, f"CREATE TABLE t (at {'datetime' if db.name == 'mysql' else 'timestamp(0)'} UNIQUE, clock time(1))")
    late = datetime(2026, 12, 31, 23, 59, 59, 990_000)
    for value in (late.isoformat(), late):
        with pytest.raises(UnfitValue, match="decimal places of a second"):
            write(db, TableWriter("t", upsert="at"), [{"at": value}])
    for items in ([{"at": late, "clock": late.time()}], pa.table({"at": [late], "clock": [late.time()]})):
        write(db, TableWriter("t"), items)
        table = sa.Table("t", sa.MetaData(), autoload_with=db)
        assert query(db, table.select()) == [(late.replace(microsecond=0), time(23, 59, 59, 900_000))]
        execute(db, "DELETE FROM t")


@on_servers
def test_a_missing_key_gets_its_default_through_a_view(db):
    execute(db, "CREATE TABLE t (a int, b int DEFAULT 7)", "CREATE VIEW v AS SELECT * FROM t")
    write(db, TableWriter("v"), [{"a": 1}, {"a": 2, "b": 2}])
    assert query(db, "SELECT b FROM t ORDER BY a") == [(7,), (2,)]


@on_mysql
def test_keys_that_share_an_indexed_prefix_do_not_replace_each_other(db):
    execute(db, "CREATE TABLE t (url text, n int, UNIQUE (url(3)))")
    write(db, TableWriter("t", upsert="url"), [{"url": "abcd", "n": 1}, {"url": "abcd", "n": 2}])
    with pytest.raises(sa.exc.IntegrityError):
        write(db, TableWriter("t", upsert="url"), [{"url": "abce", "n": 3}])
    assert query(db, "SELECT * FROM t") == [("abcd", 2)]


def test_an_upsert_of_a_new_object_changes_only_what_was_set_on_it(db):
    class Base(orm.DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "t"
        id = orm.mapped_column(sa.Integer, primary_key=True)
        a, b, c = (orm.mapped_column(sa.Integer) for _ in range(3))

    Base.metadata.create_all(db)
    write(db, TableWriter(Row, upsert=True), [Row(id=1, a=1, b=1, c=1), Row(id=1, a=2, b=None)])
    assert query(db, "SELECT a, b, c FROM t") == [(2, None, 1)]
