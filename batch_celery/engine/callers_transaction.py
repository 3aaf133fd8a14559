"""Changing the repository inside a transaction of the caller's, as `launch(connection=...)` does."""

from collections.abc import Iterator

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.dialects import dialect_of
from batch_celery.db.faults import is_disconnect
from batch_celery.db.step_connections import library_sql
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.errors import ConfigurationError
from batch_celery.model.raising import contextmanager
from batch_celery.repository import migrate, schema


@contextmanager
def joining(repository: Repository, connection: sa.Connection) -> Iterator[RepositoryTransaction]:
    """A savepoint in the caller's transaction. What is done in it takes effect if and when the caller commits."""
    ours = connection.engine is repository.main.engine
    if not ours and not dialect_of(connection).join_transaction(connection):
        raise ConfigurationError("connection= is in autocommit, so it has no transaction to join. Leave it out.")
    with library_sql(connection), connection.begin_nested():
        if not ours and not _is_repository(repository, connection):
            raise ConfigurationError(
                f"connection= is not on the repository's database, {repository.main}, so one transaction cannot "
                "cover both. Launch after your commit, or point batch_database_url at the same database."
            )
        tx = RepositoryTransaction(repository, connection, can_publish=False)
        yield tx
        tx.before_commit()


def _is_repository(repository: Repository, connection: sa.Connection) -> bool:
    if (path := dialect_of(connection).file_of(connection)) is not None:
        if path != repository.main.url.database:
            return False
        # The caller holds the only write lock, so a first use has to create the tables on this connection.
        migrate.create_if_missing(connection, repository.main, {"main"})
        return True
    return has_id_of(repository, connection)


def has_id_of(repository: Repository, connection: sa.Connection) -> bool:
    """Whether the connection sees the repository's tables. If not, the caller must roll back to a savepoint."""
    expected = repository.id
    try:
        return expected in connection.scalars(sa.select(schema.repository.c.id)).all()
    except DBAPIError as error:
        if is_disconnect(error):
            raise
        return False
