"""A value is refused only where its column would lose or change it against the schema's intent."""

from datetime import datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Partitioned, Tasklet
from batch_celery.errors import StepError
from batch_celery.items import TableWriter, UnfitValue
from tests.items.owners import execute, query, write

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
on_mysql = pytest.mark.parametrize("database_url", ["mysql"], indirect=True)


@on_sqlite
def test_sqlite_stores_whole_what_exceeds_a_declared_size(db):
    execute(db, "CREATE TABLE t (code varchar(3), a numeric(4, 2), b numeric(10), part text, PRIMARY KEY (code, part))")
    write(db, TableWriter("t"), [{"code": "Annabel", "a": "12345.67", "b": "9.99", "part": None}])
    assert query(db, "SELECT * FROM t") == [("Annabel", 12345.67, 9.99, None)]


@on_sqlite
def test_an_id_that_sqlite_would_not_generate_is_refused(db):
    execute(db, "CREATE TABLE t (id bigint PRIMARY KEY, n int)", "CREATE TABLE u (code text PRIMARY KEY)")
    for writer, item in [(TableWriter("t"), {"id": None, "n": 1}), (TableWriter("u", upsert=True), {"code": None})]:
        with pytest.raises(sa.exc.IntegrityError, match="in the primary key"):
            write(db, writer, [item])


@on_sqlite
@pytest.mark.parametrize("real", ["string", "integer"])
def test_sqlite_does_not_turn_text_into_another_number(db, real):
    execute(db, f"CREATE TABLE t (code {real})")
    table = "t" if real == "string" else sa.Table("t", sa.MetaData(), sa.Column("code", sa.String))
    for text in ["007", "1.50", "1e3", "+49", " 7", "12345678901234567890"]:
        with pytest.raises(UnfitValue, match="Declare the column as TEXT"):
            write(db, TableWriter(table), [{"code": text}])
    write(db, TableWriter(table), [{"code": each} for each in ["7", "-1.5", "A007", "", None]])
    assert query(db, "SELECT CAST(code AS text) FROM t") == [("7",), ("-1.5",), ("A007",), ("",), (None,)]


def test_a_column_that_is_declared_without_decimal_places_rounds_numbers(db):
    execute(db, "CREATE TABLE t (yen numeric(12, 0))")
    write(db, TableWriter("t"), [{"yen": Decimal("108.5")}])
    write(db, TableWriter("t"), pa.table({"yen": [Decimal("-108.5")]}))
    with pytest.raises(UnfitValue, match="0 decimal places"):
        write(db, TableWriter("t"), [{"yen": "108.5"}])
    assert query(db, "SELECT yen FROM t ORDER BY yen") == [(-109,), (109,)]


@on_mysql
def test_a_plain_decimal_on_mysql_does_not_drop_cents(db):
    execute(db, "CREATE TABLE t (amount decimal)")
    with pytest.raises(UnfitValue, match="0 decimal places"):
        write(db, TableWriter("t"), [{"amount": Decimal("9.99")}])


@on_postgres
@pytest.mark.parametrize("options", [{}, {"copy": False}], ids=str)
def test_postgresql_clips_no_name_char_or_interval(db, options):
    execute(db, 'CREATE TABLE t (label name, flag "char", days interval day, clock interval hour to minute)')
    unfit = [{"label": "é" * 32}, {"flag": "no"}, {"flag": "é"}, {"days": timedelta(hours=36)}]
    for items in [*([each] for each in unfit), [{"clock": timedelta(seconds=90)}], pa.table({"flag": ["no"]})]:
        with pytest.raises(UnfitValue):
            write(db, TableWriter("t", **options), items)
    item = {"label": "a" * 63, "flag": "n", "days": timedelta(days=2), "clock": timedelta(minutes=90)}
    write(db, TableWriter("t", **options), [item])
    assert query(db, "SELECT * FROM t") == [tuple(item.values())]


@on_mysql
def test_a_timestamp_with_milliseconds_loads_into_a_plain_datetime(db):
    execute(db, "CREATE TABLE t (at datetime)")
    write(db, TableWriter("t"), [{"at": "2026-12-31T23:59:59.999Z"}])
    assert query(db, "SELECT at FROM t") == [(datetime(2026, 12, 31, 23, 59, 59),)]


@on_mysql
@pytest.mark.parametrize("action", ["INSERT INTO log VALUES (1)", "BEGIN UPDATE IGNORE `log` SET n = n + 1; END"])
def test_a_trigger_may_read_a_table_that_cannot_roll_back_but_not_write_to_it(db, action):
    execute(
        db,
        "CREATE TABLE t (id int)",
        "CREATE TABLE log (n int) ENGINE=MyISAM",
        "CREATE TRIGGER a BEFORE INSERT ON t FOR EACH ROW /* no update log */ SET NEW.id = (SELECT count(*) FROM log)",
        "CREATE TRIGGER b AFTER DELETE ON t FOR EACH ROW INSERT INTO log VALUES (1)",
    )
    write(db, TableWriter("t"), [{"id": 1}])
    execute(db, f"CREATE TRIGGER c AFTER INSERT ON t FOR EACH ROW {action}")
    with pytest.raises(StepError, match=r"'log'.* uses the MyISAM engine"):
        write(db, TableWriter("t"), [{"id": 2}])
    assert query(db, "SELECT id FROM t") == [(0,)]


@on_postgres
@pytest.mark.parametrize("partitioned", [False, True])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_load_into_an_unlogged_table_does_not_go_on_after_a_crash(db, batch, partitioned, crashes):
    execute(db, "CREATE UNLOGGED TABLE t (id int)")
    outages = [OSError("down")]

    def process(number):
        if number == 2 and outages:
            raise outages.pop()
        return {"id": number}

    def read(ctx):
        return [int(ctx.partition_name)] if partitioned else [1, 2]

    step = Chunk("load", reader=read, resume="count", processor=process, writer=TableWriter("t"), size=1)
    job = batch.job("job", Partitioned(step, lambda ctx, grid_size: {"1": {}, "2": {}}) if partitioned else step)
    assert job.run().status == "FAILED"
    if crashes:  # The two effects of crash recovery.
        execute(db, "TRUNCATE t", "SELECT pg_stat_reset_shared('archiver')")
        assert "'t' is UNLOGGED" in job.run().error.message
    else:
        assert job.run().status == "COMPLETED"
    assert query(db, "SELECT id FROM t ORDER BY id") == ([] if crashes else [(1,), (2,)])


@on_mysql
@pytest.mark.parametrize(
    "statement",
    ["INSERT INTO log VALUES (2)", "/* why */ update `log` SET n = 2", "DELETE FROM log", "REPLACE log SET n=2"],
)
def test_a_steps_own_sql_cannot_write_to_a_table_that_cannot_roll_back(db, batch, statement):
    execute(db, "CREATE TABLE log (n int) ENGINE=MyISAM", "INSERT INTO log VALUES (1)")

    def change(ctx):
        ctx.connection.exec_driver_sql("CREATE TEMPORARY TABLE scratch (n int) ENGINE=MEMORY")
        ctx.connection.exec_driver_sql("INSERT INTO scratch SELECT n FROM log")
        ctx.connection.exec_driver_sql(statement)

    assert "'log' uses the MyISAM engine" in batch.job("job", Tasklet("change", change)).run().error.message
    assert query(db, "SELECT n FROM log") == [(1,)]
    assert batch.job("free", Tasklet("change", change, transactional=False)).run().status == "COMPLETED"
