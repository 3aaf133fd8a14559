"""Migrating the tables of version 0.1.0 gives those of a fresh install, also after a migration that was cut short."""

import re
from contextlib import ExitStack, contextmanager

import pytest
import sqlalchemy as sa

from batch_celery import SchemaMismatch
from batch_celery.repository import schema
from tests.conftest import open_batch
from tests.flows.sites import empty_database
from tests.upgrade.databases import engines_of, restore

POSTGRESQL_SCHEMA = """
    SELECT table_name, concat_ws(' ', column_name, udt_name, character_maximum_length, datetime_precision,
        collation_name, is_nullable, column_default) FROM information_schema.columns WHERE table_schema = 'public'
    UNION ALL SELECT tablename, indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION ALL SELECT conrelid::regclass::text, conname || ' ' || pg_get_constraintdef(oid) FROM pg_constraint
"""


class CutShort(Exception):
    pass


@pytest.fixture
def new_database(request, kind, tmp_path_factory):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(empty_database(request, kind, tmp_path_factory.mktemp("database")))


@pytest.fixture
def old_database(kind, new_database, tmp_path):
    def make():
        restore(kind, url := new_database(), new_database(), tmp_path)
        return url

    return make


def migrate(url):
    with open_batch(url) as batch:
        return batch.migrate()


def schema_of(url):
    """Every column, key, index and table option in the database's own words, as (database, table, line)."""
    found = set()
    for name, engine in engines_of(url).items():
        with engine.connect() as connection:
            for table, text in definitions(connection):
                if table.startswith("batch_"):
                    text = re.sub(r" AUTO_INCREMENT=\d+", "", text or "")
                    # SQLite puts an added column on the line of the column before it.
                    lines = re.sub(r", (?=\w+ [A-Z]{4})|\)$", ",\n", text).splitlines()
                    found |= {(name, table, line.strip(", \t")) for line in lines}
    return found


def definitions(connection):
    if connection.dialect.name == "sqlite":
        return connection.exec_driver_sql("SELECT tbl_name, sql FROM sqlite_master").all()
    if connection.dialect.name == "postgresql":
        return connection.exec_driver_sql(POSTGRESQL_SCHEMA).all()
    tables = sa.inspect(connection).get_table_names()
    return [connection.exec_driver_sql(f"SHOW CREATE TABLE {table}").one() for table in tables]


def create_declared_tables(url):
    engines = engines_of(url)
    for table in schema.metadata.tables.values():
        table.create(engines.get("live" if table.info["live"] else "main", engines["main"]))


def rewritten_rows(url):
    queries = ["SELECT id, kind FROM batch_unit ORDER BY id", "SELECT id, graph FROM batch_definition ORDER BY id"]
    with engines_of(url)["main"].connect() as connection:
        return [connection.exec_driver_sql(query).all() for query in queries]


@contextmanager
def cut_short_at(start, database=""):
    """Fail the first statement that begins with `start`, in a database whose name ends with `database`."""

    def cut(connection, cursor, statement, *_):
        if statement.lstrip().startswith(start) and connection.engine.url.database.endswith(database):
            if start == "ALTER TABLE":
                cursor.execute("COMMIT")  # as MariaDB does before it begins one
            raise CutShort

    sa.event.listen(sa.Engine, "before_cursor_execute", cut)
    try:
        with pytest.raises(CutShort):
            yield
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", cut)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mysql"])
def test_migrated_fresh_and_declared_tables_are_the_same(kind, old_database, new_database):
    old, fresh, declared = old_database(), new_database(), new_database()
    before = schema_of(old)

    assert (migrate(old), migrate(fresh)) == ("0001", None)
    create_declared_tables(declared)

    migrated = schema_of(old)
    assert migrated == schema_of(fresh) != before
    assert {line for line in migrated if line[1] != "batch_version"} == schema_of(declared)
    if kind == "sqlite":
        never_reused = {(database, table) for database, table, line in migrated if "AUTOINCREMENT" in line}
        assert never_reused >= {("main", "batch_unit"), ("main", "batch_execution"), ("live", "batch_event")}


@pytest.mark.parametrize(
    ("kind", "cuts"),
    [
        ("mysql", [("UPDATE batch_definition",), ("ALTER TABLE",), ("UPDATE batch_version",)]),
        ("sqlite", [("UPDATE batch_version",), ("UPDATE batch_version", "-live")]),
    ],
    ids=["mysql", "sqlite"],
)
def test_a_migration_that_was_cut_short_is_finished_by_the_next(old_database, cuts):
    interrupted, whole = old_database(), old_database()
    migrate(whole)
    for cut in cuts:
        with cut_short_at(*cut):
            migrate(interrupted)
        with open_batch(interrupted) as batch, pytest.raises(SchemaMismatch, match="batch migrate"):
            batch.executions()

    migrate(interrupted)

    assert schema_of(interrupted) == schema_of(whole)
    assert rewritten_rows(interrupted) == rewritten_rows(whole)
    with open_batch(interrupted) as batch:
        assert batch.executions("waiting")[0].status == "STARTED"


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mysql"])
def test_counts_of_submissions_move_to_the_checkpoints_extensions(old_database):
    url = old_database()
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    old = '{"state":{"submitted":1},"submitted":{"7.1":2}}'
    with engine.begin() as connection:
        connection.execute(sa.text("UPDATE batch_unit SET checkpoint = :old WHERE id = 1"), {"old": old})

    migrate(url)

    with engine.connect() as connection:
        new = connection.exec_driver_sql("SELECT checkpoint FROM batch_unit WHERE id = 1").scalar_one()
    assert new == '{"state":{"submitted":1},"extensions":{"pipeline_submissions":{"7.1":2}}}'
