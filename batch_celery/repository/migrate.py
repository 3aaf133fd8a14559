"""Creating, checking and upgrading the tables."""

import logging
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.database import Database
from batch_celery.db.drivers.silence import no_time_limit
from batch_celery.db.faults import is_contention, is_disconnect
from batch_celery.errors import ConfigurationError, SchemaMismatch
from batch_celery.model.raising import contextmanager

REVISION = "0003"
VERSION_TABLE = "batch_version"


def ensure(database: Database, parts: set[str]) -> None:
    """Create the tables on first use. Tables of another version are an error: only `upgrade` changes them."""
    with _explained(database), database.connect() as connection:
        found = revision(connection)
    if found is None:
        with schema_lock(database) as connection:
            create_if_missing(connection, database, parts)
    else:
        _check(found, database)


def create_if_missing(connection: sa.Connection, database: Database, parts: set[str]) -> None:
    if (found := revision(connection)) is None:
        with _quietly():
            _run(connection, database, parts)
    else:
        _check(found, database)


def upgrade(database: Database, parts: set[str]) -> str | None:
    """Bring the tables up to date, and return the revision that they had."""
    with schema_lock(database) as connection:
        found = revision(connection)
        with _quietly():
            _run(connection, database, parts)
    return found


def is_outdated(database: Database) -> bool:
    with _explained(database), database.connect() as connection:
        found = revision(connection)
    return found is not None and found < REVISION


def revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))


@contextmanager
def schema_lock(database: Database) -> Iterator[sa.Connection]:
    """A transaction in which only one process at a time changes tables."""
    with no_time_limit(), _explained(database), database.transaction() as connection:
        if database.dialect.lock_schema:
            connection.exec_driver_sql(database.dialect.lock_schema)
        try:
            yield connection
            database.commit(connection)
        finally:
            if database.dialect.unlock_schema and not connection.invalidated:
                connection.exec_driver_sql(database.dialect.unlock_schema)


@contextmanager
def _explained(database: Database) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        if is_disconnect(error) or is_contention(error):
            raise database.unavailable(error) from None
        reason = str(error.orig).strip().partition("\n")[0]
        raise ConfigurationError(
            f"Cannot set up the batch_ tables in {database}: {reason}. Check {database.setting}, or run "
            "`celery -A APP batch migrate` as a user who may create tables."
        ) from None


def _check(found: str, database: Database) -> None:
    if found != REVISION:
        raise SchemaMismatch(
            f"The batch_ tables in {database} are at revision {found}, but this version of batch-celery needs "
            f"{REVISION}. " + (_UPGRADE_TABLES if found < REVISION else _UPGRADE_LIBRARY)
        )


_UPGRADE_TABLES = "Run `celery -A APP batch migrate`."
_UPGRADE_LIBRARY = "Install the batch-celery version that made them."


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep Alembic's INFO messages out of a worker's log, without changing the user's logging for good."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    loggers = [logging.getLogger(f"alembic.runtime.{name}") for name in ("migration", "plugins")]
    for logger in loggers:
        logger.addFilter(is_warning)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_warning)


def _run(connection: sa.Connection, database: Database, parts: set[str]) -> None:
    # Imported here, since most processes never need Alembic.
    from alembic.config import Config
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    scripts = ScriptDirectory.from_config(config)
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    found = context.get_current_revision()
    if found is not None and found not in {script.revision for script in scripts.walk_revisions()}:
        raise SchemaMismatch(f"The batch_ tables in {database} are at the unknown revision {found}. {_UPGRADE_LIBRARY}")
    # Each script is handed its operations: Alembic's global `op` is not safe with threads.
    for script in reversed(list(scripts.iterate_revisions("head", found))):
        with database.dialect.migrating(connection):
            script.module.upgrade(Operations(context), parts)
        context.stamp(scripts, script.revision)
