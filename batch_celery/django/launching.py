"""Launching, abandoning and purging inside `atomic()`."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import sqlalchemy as sa
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from sqlalchemy.exc import OperationalError

from batch_celery.db.faults import is_contention
from batch_celery.django import databases
from batch_celery.django.borrowing import borrowed
from batch_celery.engine import callers_transaction
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.errors import ConfigurationError, InvalidAction
from batch_celery.model.raising import contextmanager
from batch_celery.repository import schema
from batch_celery.runtime import context


class _Change:
    """What Django's transaction has done to an execution. It is that transaction's on_commit callback."""

    def __init__(self, tx: RepositoryTransaction, connection: Any, execution_id: int | None) -> None:
        self.tx, self.connection, self.execution_id = tx, connection, execution_id

    def __call__(self) -> None:
        _uncommitted.changes.discard(self)
        self.tx.after_commit()


class _Uncommitted(threading.local):
    """Each thread has connections of its own. A rollback makes Django drop a callback, which removes it here too."""

    def __init__(self) -> None:
        self.changes: weakref.WeakSet[_Change] = weakref.WeakSet()


_uncommitted = _Uncommitted()


class _AnotherDatabase(Exception):
    pass


def launch(repository: Repository, work: Callable[[RepositoryTransaction], int]) -> int | None:
    if not (in_transaction := _in_transaction()):
        return None
    ours = next((each for each in in_transaction if _holds(each, repository)), None)
    for other in in_transaction:
        # In a step, all aliases of its database share one connection.
        if not (ours and other.connection is ours.connection) and not _is_only_in_test_case(other):
            using = "" if other.alias == DEFAULT_DB_ALIAS else f", using={other.alias!r}"
            raise ConfigurationError(
                f"This launch is inside a transaction on DATABASES[{other.alias!r}], but it is stored in "
                f"{repository.main}, and one transaction cannot cover both. The job could start before your rows are "
                f"committed, or after a rollback. Write transaction.on_commit(lambda: job.launch(...){using})."
            )
    if ours is None:
        return None
    with _joining(repository, ours, None) as launched:
        launched.execution_id = work(launched.tx)
    return launched.execution_id


def change(repository: Repository, execution_id: int | None) -> AbstractContextManager[RepositoryTransaction] | None:
    @contextmanager
    def joined(connection: Any) -> Iterator[RepositoryTransaction]:
        with _joining(repository, connection, execution_id) as made:
            yield made.tx

    # A step's own transaction is not joined, or a step that purges a long history would have to commit it all at once.
    if (step := context.running.get(None)) is not None and context.claim_of(step).transaction.transactional:
        return None
    return next((joined(each) for each in _in_transaction() if _holds(each, repository)), None)


def uncommitted(repository: Repository, execution_id: int | None) -> AbstractContextManager[sa.Connection] | None:
    for made in _uncommitted.changes:
        is_wanted = made.tx.repository is repository and execution_id in (None, made.execution_id)
        # Under gevent or asyncio, one thread may serve several requests.
        if is_wanted and made.connection is connections[made.connection.alias]:
            made.connection.validate_no_broken_transaction()
            return borrowed(made.connection)
    return None


@contextmanager
def _joining(repository: Repository, connection: Any, execution_id: int | None) -> Iterator[_Change]:
    sees_commit = connection.in_atomic_block and connection.commit_on_exit
    # With Django's own savepoint, Django also learns if an error has ended the whole transaction.
    with transaction.atomic(connection.alias), borrowed(connection) as ours:
        made = _Change(RepositoryTransaction(repository, ours, can_publish=sees_commit), connection, execution_id)
        yield made
        made.tx.before_commit()
    if sees_commit:
        _uncommitted.changes.add(made)
        connection.on_commit(made)


def require_no_transaction() -> None:
    """The steps of `job.run` use other connections. They would miss the caller's rows, or wait for its locks."""
    if context.running.get(None) is not None:
        return
    for connection in _in_transaction():
        if _is_only_in_test_case(connection):
            raise InvalidAction(
                "job.run() commits, so it cannot run in a test that is rolled back. Use TransactionTestCase in place "
                "of TestCase or, with pytest, the batch_sandbox fixture."
            )
        raise InvalidAction(
            f"job.run() commits as it goes, so it cannot be in the transaction on DATABASES[{connection.alias!r}]. "
            "Call it outside atomic(), or use job.launch(). In a migration, set atomic = False."
        )


@contextmanager
def between_transactions() -> Iterator[None]:
    """Leave this thread's atomic() blocks, which commits them, and enter them again afterwards.

    Around a step, such a block would hold SQLite's write lock for good. It would also keep the writes of a step with
    `transactional=False` uncommitted until after the step had completed.
    """
    # Inside another step, which has called job.run, the blocks belong to that step's transaction.
    connected = [] if context.running.get(None) else _in_transaction()
    with ExitStack() as stack:
        for block in reversed([block for connection in connected for block in connection.atomic_blocks]):
            stack.callback(block.__enter__)
            block.__exit__(None, None, None)
        yield


def _in_transaction() -> list[Any]:
    """This thread's connections that have a transaction open, the default one first. Replicas do not count."""
    found: list[Any] = list(connections.all(initialized_only=True))
    found = [each for each in found if each.in_atomic_block or not _autocommits(each)]
    found = [each for each in found if not each.settings_dict["TEST"]["MIRROR"]]
    return sorted(found, key=lambda each: each.alias != DEFAULT_DB_ALIAS)


def _autocommits(connection: Any) -> bool:
    return bool(connection.settings_dict["AUTOCOMMIT"] if connection.connection is None else connection.autocommit)


def _is_only_in_test_case(connection: Any) -> bool:
    """Whether only TestCase has opened the transaction, so that the code under test has none."""
    return bool(connection.atomic_blocks) and all(block._from_testcase for block in connection.atomic_blocks)


def _holds(connection: Any, repository: Repository) -> bool:
    """Whether the repository's tables are in the connection's database. URLs cannot tell: one may be a pooler's."""
    if connection.vendor != databases.vendor_of(repository.main.url):
        return False
    connection.validate_no_broken_transaction()
    if connection.vendor == "sqlite":
        return _holds_file(connection, repository)
    try:
        with transaction.atomic(connection.alias), borrowed(connection) as ours:
            if not callers_transaction.has_id_of(repository, ours):
                raise _AnotherDatabase
    except _AnotherDatabase:
        return False
    return True


def _holds_file(connection: Any, repository: Repository) -> bool:
    with borrowed(connection) as ours:
        if repository.main.dialect.file_of(ours) != repository.main.url.database:
            return False
        if not connection.connection.in_transaction:  # Autocommit is off, and nothing has been written yet.
            ours.exec_driver_sql("BEGIN IMMEDIATE")
        try:
            # Wait for the write lock before reading. After a read, SQLite would give up at once if a worker had it.
            ours.execute(schema.repository.delete().where(sa.false()))
        except OperationalError as error:
            if is_contention(error) or "no such table" not in str(error):
                raise
            raise ConfigurationError(f"{repository.main} has no batch_ tables yet. Run `manage.py migrate`.") from None
    return bool(repository.id)  # This checks the tables' revision.
