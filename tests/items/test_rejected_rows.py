"""A row that the database rejects is named and can be skipped, with the same error class on every database."""

import pyarrow as pa
import pytest
import sqlalchemy as sa
from pyarrow import parquet
from sqlalchemy import orm
from sqlalchemy.exc import DataError, IntegrityError

from batch_celery import Chunk, Listener, Skip, current_step
from batch_celery.items import OrmWriter, TableWriter
from batch_celery.items.arrow import ParquetReader
from tests.conftest import open_batch
from tests.items.owners import execute, query

NOISE = "".join(f"{pow(n, 65537, 2**61 - 1):x}" for n in range(2, 1000))  # Too irregular to be compressed.


def table(column="v varchar(9)", options=""):
    return f"CREATE TABLE t (id int PRIMARY KEY, {column}) {options}"


def postgres_trigger(action):
    return [
        table(),
        f"CREATE OR REPLACE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {action}; RETURN NEW; END $$",
        "CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.v = 'bad') EXECUTE FUNCTION f()",
    ]


def mysql_trigger(action):
    return [table(), f"CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW IF NEW.v = 'bad' THEN {action}; END IF"]


def sqlite_trigger(action):
    return [table(), f"CREATE TRIGGER g AFTER INSERT ON t WHEN NEW.v = 'bad' BEGIN SELECT {action}; END"]


# The statements that make the table, the value that it rejects, and the class of the error.
EVERYWHERE = [
    ([table("v varchar(9) CHECK (v <> 'bad')")], "bad", IntegrityError),
    ([table("v varchar(9) NOT NULL")], None, IntegrityError),
    ([table()], "\ud800", DataError),
]
REJECTIONS = {
    "sqlite": [
        (sqlite_trigger("RAISE(ABORT, 'no')"), "bad", IntegrityError),
        (sqlite_trigger("RAISE(FAIL, 'no')"), "bad", IntegrityError),
        (sqlite_trigger("RAISE(ROLLBACK, 'no')"), "bad", IntegrityError),
        ([table("v text NOT NULL ON CONFLICT ROLLBACK")], None, IntegrityError),
    ],
    "postgresql": [
        (postgres_trigger("RAISE EXCEPTION 'no'"), "bad", IntegrityError),
        (postgres_trigger("RAISE SQLSTATE 'U0001'"), "bad", IntegrityError),
        (postgres_trigger("ASSERT false"), "bad", IntegrityError),
        ([table(), "CREATE INDEX ON t (v)", "ALTER TABLE t ALTER v TYPE text"], NOISE, DataError),
        ([table()], "a\0", DataError),
        ([table()], "far too long", DataError),
    ],
    "mysql": [
        (mysql_trigger("SIGNAL SQLSTATE '45000'"), "bad", IntegrityError),
        (mysql_trigger("SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = 30001"), "bad", IntegrityError),
        ([table("v varchar(9) CHARACTER SET latin1")], "中", DataError),
        ([table("v varchar(9) CHARACTER SET utf8mb3")], "🙂", DataError),
        ([table()], "far too long", DataError),
    ],
}


class Base(orm.DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "t"
    id = orm.mapped_column(sa.Integer, primary_key=True, autoincrement=False)
    v = orm.mapped_column(sa.Text)


def library_sql(items, ctx):
    ctx.connection.execute(sa.text("INSERT INTO t VALUES (:id, :v)"), items)


WAYS = {
    "table": {"writer": TableWriter("t")},
    "upsert": {"writer": TableWriter("t", upsert=True)},
    "orm": {"writer": OrmWriter(), "processor": lambda item: Row(**item)},
    "own SQL": {"writer": library_sql},
}


@pytest.fixture
def load(batch):
    names = map("job{}".format, range(1000))

    def run(items, **options):
        return batch.job(next(names), Chunk("load", reader=lambda ctx: items, resume="count", **options)).run()

    return run


def around(bad, good="ok"):
    return [{"id": n, "v": bad if n == 4 else good} for n in range(1, 6)]


def assert_skips_the_fourth(db, execution, case=None):
    assert (execution.status, [skip.position for skip in execution.skips()]) == ("COMPLETED", [4]), case
    assert query(db, "SELECT id FROM t ORDER BY id") == [(1,), (2,), (3,), (5,)], case
    execute(db, "DELETE FROM t")


def test_a_rejected_row_is_skipped_or_named_however_it_is_written(db, load):
    for statements, bad, kind in EVERYWHERE + REJECTIONS[db.name]:
        execute(db, "DROP TABLE IF EXISTS t", *statements)
        for way, options in WAYS.items():
            assert_skips_the_fourth(db, load(around(bad), skip=Skip(kind, limit=1), **options), (statements, way))
        failed = load(around(bad), writer=TableWriter("t"))
        assert "position 4" in failed.error.message, statements
        assert query(db, "SELECT id FROM t") == []


def test_a_rejected_row_of_a_batch_is_skipped(db, batch, tmp_path):
    for number, (statements, bad, kind) in enumerate(EVERYWHERE + REJECTIONS[db.name]):
        if bad != "\ud800":  # Arrow cannot hold it.
            execute(db, "DROP TABLE IF EXISTS t", *statements)
            parquet.write_table(pa.Table.from_pylist(around(bad)), path := tmp_path / f"{number}.parquet")
            step = Chunk("load", reader=ParquetReader(path), writer=TableWriter("t"), skip=Skip(kind, limit=1))
            assert_skips_the_fourth(db, batch.job(f"job{number}", step).run(), statements)


@pytest.mark.parametrize("kind", [ValueError, DataError])
def test_a_value_that_does_not_fit_has_both_classes_whoever_notices(db, load, kind):
    sized = [("varchar(3)", "abc", "abcd"), ("varchar(3)", "abc", "abc\n"), ("numeric(4, 2)", 1, 100)]
    cases = [] if db.name == "sqlite" else sized  # SQLite stores these whole.
    for column, good, bad in [*cases, ("bigint", 1, 2**70), ("date", "2026-01-01", "never")]:
        execute(db, "DROP TABLE IF EXISTS t", table(f"v {column}"))
        assert_skips_the_fourth(db, load(around(bad, good), writer=TableWriter("t"), skip=Skip(kind, limit=1)), bad)


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_a_row_without_a_partition_or_outside_a_view_breaks_a_rule(db, load):
    execute(db, "CREATE TABLE t (id int, v int) PARTITION BY LIST (v)" + {
        "postgresql": "; CREATE TABLE p PARTITION OF t FOR VALUES IN (1, 2)",
        "mysql": " (PARTITION p VALUES IN (1, 2))",
    }[db.name], "CREATE VIEW ones AS SELECT * FROM t WHERE v = 1 WITH CHECK OPTION")  # fmt: skip
    for name, bad in [("t", 3), ("ones", 2)]:
        assert_skips_the_fourth(db, load(around(bad, 1), writer=TableWriter(name), skip=Skip(IntegrityError, limit=1)))


@pytest.mark.filterwarnings("ignore:Column .* is marked as a member of the primary key")
def test_a_missing_value_breaks_a_rule(db, load):
    execute(db, "CREATE TABLE t (id int NOT NULL, v varchar(9) PRIMARY KEY)")
    for missing in ({"v": "d"}, {"id": 4}, {"id": 4, "v": None}):
        items = [missing if n == 4 else {"id": n, "v": str(n)} for n in range(1, 6)]
        assert_skips_the_fourth(db, load(items, writer=TableWriter("t"), skip=Skip(IntegrityError, limit=1)), missing)


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_an_upsert_key_that_its_character_set_lacks_is_skipped(db, load):
    execute(db, table("v varchar(9) CHARACTER SET latin1 UNIQUE"))
    items = [{"id": n, "v": "中" if n == 4 else str(n)} for n in range(1, 6)]
    assert_skips_the_fourth(db, load(items, writer=TableWriter("t", upsert="v"), skip=Skip(DataError, limit=1)))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_row_that_rolls_the_transaction_back_takes_only_its_own_sql_along(db, load):
    execute(db, *sqlite_trigger("RAISE(ROLLBACK, 'no')"), "CREATE TABLE log (id int)")

    def note(item):
        current_step().connection.exec_driver_sql(f"INSERT INTO log VALUES ({item['id']})")
        return item

    class NoteChunks(Listener):
        def before_chunk(self, ctx):
            note({"id": 0})

    options = {"processor": note, "listeners": [NoteChunks()], "writer": TableWriter("t")}
    assert_skips_the_fourth(db, load(around("bad"), skip=Skip(IntegrityError, limit=1), **options))
    assert [each for (each,) in query(db, "SELECT id FROM log")][:9] == [0, 1, 0, 2, 0, 3, 0, 0, 5]
    failed = load(around("bad"), skip=Skip(KeyError, limit=1), **options)
    assert (failed.error.type, "position 4" in failed.error.message) == ("IntegrityError", True)


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_a_row_that_is_larger_than_a_packet_is_skipped(db, load):
    execute(db, table("v longtext"))
    items = around("é" * (query(db, "SELECT @@max_allowed_packet")[0][0] // 2))
    assert_skips_the_fourth(db, load(items, writer=TableWriter("t"), skip=Skip(DataError, limit=1)))


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_the_largest_statement_that_the_server_takes_is_sent(db, load):
    ((limit,),) = query(db, "SELECT @@max_allowed_packet")

    def send(sizes, ctx):
        ctx.connection.exec_driver_sql("DO 1".ljust(sizes[0]))

    execution = load([limit - 2, limit - 1], writer=send, size=1, skip=Skip(DataError, limit=1))
    assert [(skip.position, "max_allowed_packet" in skip.error) for skip in execution.skips()] == [(2, True)]


@pytest.mark.parametrize("client_encoding", ["utf8", "latin1"])
def test_a_character_that_the_servers_encoding_lacks_is_skipped(postgres_url, client_encoding):
    url = sa.make_url(postgres_url)
    admin = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    execute(admin, f"CREATE DATABASE {url.database}_l ENCODING latin1 TEMPLATE template0")
    url = url.set(database=f"{url.database}_l", query={"client_encoding": client_encoding})
    db = sa.create_engine(url, poolclass=sa.NullPool)
    execute(db, table())
    with open_batch(url.render_as_string()) as batch:
        step = Chunk("load", reader=lambda ctx: around("中", "é"), resume="count", writer=TableWriter("t"),
                     skip=Skip(DataError, limit=1))  # fmt: skip
        assert_skips_the_fourth(db, batch.job("load", step).run())


def test_a_fault_that_is_not_about_the_row_is_never_skipped(db, load):
    faults = {
        "sqlite": [sqlite_trigger("* FROM missing")],
        "postgresql": [
            postgres_trigger("INSERT INTO missing VALUES (1)"),
            *(postgres_trigger(f"RAISE {name}") for name in ("insufficient_privilege", "disk_full", "query_canceled")),
            [table("v text, n smallserial"), "SELECT setval('t_n_seq', 32767)"],
        ],
        "mysql": [
            mysql_trigger("INSERT INTO missing VALUES (1)"),
            mysql_trigger("SET @a = (SELECT id FROM t a, t b)"),
            [table("v text, n tinyint AUTO_INCREMENT UNIQUE", "AUTO_INCREMENT = 128")],
        ],
    }
    for statements in faults[db.name]:
        execute(db, "DROP TABLE IF EXISTS t", *statements)
        execution = load(around("bad"), writer=TableWriter("t"), skip=Skip(Exception, limit=9))
        assert (execution.status, list(execution.skips())) == ("FAILED", []), statements
