"""Times in the hour that autumn repeats, in a session whose zone has daylight saving."""

from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk
from batch_celery.errors import InputError
from batch_celery.items import OrmWriter, SqlReader, key_ranges
from tests.conftest import open_batch
from tests.items.owners import Owner, execute, query
from tests.items.test_sql_reader import read, read_parts

pytestmark = pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)

CHANGE = datetime(2025, 10, 26, 1, tzinfo=UTC)
TIMES = [CHANGE + timedelta(minutes=20 * n) for n in range(-5, 3)]
NUMBERS = list(range(len(TIMES)))
# The test server has no zones loaded. This one has an hour of summer time until CHANGE.
MYSQL_ZONE = [
    "INSERT IGNORE INTO mysql.time_zone VALUES (9000, 'N')",
    "INSERT IGNORE INTO mysql.time_zone_name VALUES ('Test/Berlin', 9000)",
    "INSERT IGNORE INTO mysql.time_zone_transition_type VALUES (9000, 0, 3600, 0, 'CET'), (9000, 1, 7200, 1, 'CEST')",
    f"INSERT IGNORE INTO mysql.time_zone_transition VALUES (9000, 1743296400, 1), (9000, {CHANGE.timestamp():.0f}, 0)",
]


class Base(orm.DeclarativeBase):
    pass


class FileRecord(Base):
    __tablename__ = "readings"
    at = orm.mapped_column(sa.DateTime(timezone=True), primary_key=True)
    n = orm.mapped_column(sa.Integer)
    v = orm.mapped_column(sa.Integer)


readings = FileRecord.__table__
by_number = sa.Table(
    "readings", sa.MetaData(), sa.Column("at", sa.DateTime), sa.Column("n", sa.Integer, primary_key=True)
)


@pytest.fixture
def berlin(db):
    """An engine in Berlin's zone, with a row for each of the times."""
    if db.name == "mysql":
        execute(db, *MYSQL_ZONE, "SET time_zone = '+00:00'")
    kind, zone = ("timestamp(6)", "") if db.name == "mysql" else ("timestamptz", "+00")
    rows = ", ".join(f"('{at:%F %T}{zone}', {n}, {n % 2})" for n, at in enumerate(TIMES))
    execute(db, f"CREATE TABLE readings (at {kind} PRIMARY KEY, n int, v int)", f"INSERT INTO readings VALUES {rows}")
    options = {"mysql": {"init_command": "SET time_zone = 'Test/Berlin'"}}
    url = db.url.update_query_dict(options.get(db.name, {"options": "-c timezone=Europe/Berlin"}))
    engine = sa.create_engine(url)
    yield engine
    engine.dispose()


def numbers(rows):
    return [row["n"] for row in rows]


def test_every_row_comes_once_in_order_wherever_pages_restarts_and_partitions_fall(berlin):
    keyless = sa.table("readings", sa.column("at"), sa.column("n"))
    cases = [
        (sa.select(readings), (), NUMBERS),
        (sa.select(readings).order_by(readings.c.at.desc()), (), NUMBERS[::-1]),
        (sa.select(readings), "v", NUMBERS[::2] + NUMBERS[1::2]),
        (sa.select(by_number), "at", NUMBERS),
        (sa.select(keyless), "at", NUMBERS),
    ]
    for select, key, wanted in cases:
        for page_size, size in [(1, 100), (3, 100), (100, 1)]:
            assert numbers(read(Owner(berlin), SqlReader(select, key=key, page_size=page_size), size)) == wanted
        reader = SqlReader(select, key=key)
        parts = read_parts(berlin, reader, reader.partitions(Owner(berlin), 8))
        assert ([n for part in parts for n in numbers(part)], len(parts)) == (wanted, 2 if key == "v" else 8)
    parts = read_parts(berlin, SqlReader(sa.select(readings)), key_ranges(readings.c.at)(Owner(berlin), 8))
    assert list(map(numbers, parts)) == [[n] for n in NUMBERS]


@pytest.mark.parametrize(
    ("select", "key", "change"),
    [
        (sa.select(by_number), "at", "at = (SELECT * FROM (SELECT at FROM readings WHERE n = 5) later) WHERE n = 2"),
        (sa.select(readings), "n", "n = 6 WHERE n = 5"),
    ],
)
def test_a_row_that_moves_ahead_is_noticed(berlin, select, key, change):
    execute(
        berlin, "ALTER TABLE readings DROP " + ("PRIMARY KEY" if berlin.name == "mysql" else "CONSTRAINT readings_pkey")
    )
    reader = Owner(berlin).open(SqlReader(select, key=key))
    reader.read_into([], 3 if key == "at" else 6)
    execute(berlin, f"UPDATE readings SET {change}")
    with pytest.raises(InputError, match="read twice"):
        reader.checkpoint()


def test_a_checkpoint_of_version_0_1_0_is_resumed(berlin):
    ((after,), (through,)) = query(berlin, "SELECT at FROM readings WHERE n IN (0, 3) ORDER BY n")
    items = []
    checkpoint = {"key": ["readings.at"], "after": [after], "through": [through - timedelta(minutes=40)]}
    Owner(berlin).open(SqlReader(sa.select(readings)), checkpoint).read_into(items, 9)
    assert numbers(items) == [1]


def test_objects_with_such_a_primary_key_are_never_taken_for_each_other(berlin):
    def add(reading):
        reading.v += 10
        return reading

    with open_batch(berlin.url.render_as_string(hide_password=False)) as batch:
        error = batch.job("job", Chunk("add", SqlReader(sa.select(FileRecord)), OrmWriter(), add)).run().error
    if berlin.name == "mysql":
        assert "the session's zone has twice" in error.message
    else:
        assert query(berlin, "SELECT v FROM readings ORDER BY n") == [(10 + n % 2,) for n in NUMBERS]
