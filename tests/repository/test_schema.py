"""Creating, checking and migrating the tables."""

import re
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from batch_celery import ConfigurationError, RepositoryUnavailable, SchemaMismatch, Tasklet
from batch_celery.engine import step_database
from batch_celery.repository import migrate, schema
from tests.conftest import open_batch
from tests.support.servers import Port


def nothing(batch):
    return batch.job("nothing", Tasklet("step", lambda ctx: None))


def test_the_migration_makes_exactly_the_declared_schema(batch):
    assert batch.migrate() is None

    main, live = batch.repository.main, batch.repository.live
    for database in {main, live}:
        declared = sa.MetaData()
        for table in schema.metadata.tables.values():
            if database is (live if table.info["live"] else main):
                table.to_metadata(declared)
        with database.connect() as connection:
            # MySQL gives `false` back as 0, which Alembic takes for a change.
            options = {
                "version_table": migrate.VERSION_TABLE,
                "compare_server_default": "mysql" not in database.dialect.names,
            }
            differences = compare_metadata(MigrationContext.configure(connection, opts=options), declared)
            keys = {name: sa.inspect(connection).get_pk_constraint(name) for name in declared.tables}
        if "mysql" in database.dialect.names:  # It lacks an index that is of use only as a partial one.
            assert differences.pop()[1].name == "batch_unit_placed"
        assert differences == []
        for name, table in declared.tables.items():
            assert keys[name]["constrained_columns"] == table.primary_key.columns.keys()


def test_migrating_again_changes_nothing(batch):
    execution = nothing(batch).run()

    assert batch.migrate() == migrate.REVISION
    assert batch.execution(execution.id).status == "COMPLETED"


def test_the_tables_page_names_every_table():
    page = (Path(__file__).parents[2] / "docs" / "tables.md").read_text()

    tables = {*schema.metadata.tables, step_database.checkpoints.name, migrate.VERSION_TABLE}
    assert tables - set(re.findall(r"`(batch_\w+)`", page)) == set()


@pytest.mark.parametrize(("revision", "remedy"), [("0000", "batch migrate"), ("9999", "Install the batch-celery")])
def test_tables_of_another_version_are_refused_and_left_alone(batch, db, database_url, revision, remedy):
    batch.migrate()
    with db.begin() as connection:
        connection.execute(sa.text("UPDATE batch_version SET version_num = :revision"), {"revision": revision})

    with open_batch(database_url) as other:
        with pytest.raises(SchemaMismatch, match=f"revision {revision}.*{remedy}"):
            nothing(other).launch()
        with pytest.raises(SchemaMismatch, match="unknown revision"):
            other.migrate()
    with db.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM batch_execution")) == 0


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_a_first_use_that_was_cut_short_on_mysql_is_finished_by_the_next(batch, db, database_url):
    first_id = batch.repository.id
    with db.begin() as connection:
        connection.exec_driver_sql("DROP TABLE batch_version, batch_node")

    with open_batch(database_url) as other:
        assert nothing(other).run().status == "COMPLETED"
        assert other.repository.id == first_id


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_user_who_may_not_create_tables_is_told_to_migrate(db, database_url, batch):
    role = sa.make_url(database_url).database
    with db.begin() as connection:
        connection.exec_driver_sql(f"CREATE ROLE {role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")

    with open_batch(database_url.replace("postgres@", f"{role}@")) as limited:
        job = nothing(limited)
        with pytest.raises(ConfigurationError, match=r"permission denied.*batch migrate"):
            job.launch()
        batch.migrate()
        with db.begin() as connection:
            connection.exec_driver_sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
            connection.exec_driver_sql(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {role}")
        assert job.run().status == "COMPLETED"


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_a_server_that_is_down_is_named(scheme):
    with Port() as port, open_batch(f"{scheme}://shop@127.0.0.1:{port}/shop") as batch:  # noqa: SIM117
        with pytest.raises(RepositoryUnavailable, match=f"{port}/shop.*batch_database_url"):
            nothing(batch).launch()
