"""Databases as version 0.1.0 made them."""

from datetime import UTC, datetime, timedelta
from importlib import import_module

import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from tests.upgrade import jobs, recordings

FIRST_MIGRATION = "batch_celery.repository.migrations.versions.0001_initial"

# No migration makes this table or changes it, since it is in the step's database.
checkpoints = sa.Table(
    "batch_checkpoint",
    sa.MetaData(),
    sa.Column("step_key", sa.String(64), primary_key=True),
    sa.Column("fence", sa.BigInteger, nullable=False),
    sa.Column("last_commit", sa.Text),
    sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
)


def engines_of(url):
    """A SQLAlchemy engine for each database of a repository. SQLite has two files."""
    urls = {"main": url, "live": f"{url}-live"} if url.startswith("sqlite") else {"main": url}
    return {name: sa.create_engine(each, poolclass=sa.NullPool) for name, each in urls.items()}


def create_first_schema(url):
    engines = engines_of(url)
    for name, engine in engines.items():
        with engine.begin() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": "batch_version"})
            parts = {name} if "live" in engines else {"main", "live"}
            import_module(FIRST_MIGRATION).upgrade(Operations(context), parts)
            context._ensure_version_table()
            connection.exec_driver_sql("INSERT INTO batch_version VALUES ('0001')")


def restore(kind, url, step_url, folder):
    """Fill two empty databases and a folder with the recording for `kind`, as if it had been made two hours ago."""
    create_first_schema(url)
    engines = engines_of(url) | {"step": engines_of(step_url)["main"]}
    for name in ("main", "step"):
        jobs.metadata.create_all(engines[name])
    checkpoints.create(engines["step"])
    recordings.load(kind, engines, folder, datetime.now(UTC) - timedelta(hours=2))
