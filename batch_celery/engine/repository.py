"""The repository as the engine uses it, and one transaction on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.cluster.liveness import DyingProcesses, LockFiles
from batch_celery.db import connections, queued
from batch_celery.db.database import Database
from batch_celery.db.faults import is_contention
from batch_celery.engine.framework import Framework
from batch_celery.engine.units import Offer, Unit
from batch_celery.errors import InvalidAction
from batch_celery.model.graph import Graph
from batch_celery.model.settings import Settings
from batch_celery.repository.storage import Storage

if TYPE_CHECKING:
    from batch_celery.engine.claims import Owner
    from batch_celery.engine.extensions import Extension

T = TypeVar("T")

CHANNEL = "batch_units"
_TRIES = 10


class Repository(Storage):
    """The repository's databases, with what the engine needs beside them.

    `publish` sends offers to the broker. It is allowed to lose some, since idle nodes also look for units in the
    database.
    """

    def __init__(
        self,
        settings: Settings,
        publish: Callable[[Sequence[Offer]], None],
        extensions: Sequence[Extension],
        framework: Framework,
    ) -> None:
        super().__init__(settings)
        self.publish, self.extensions, self.framework = publish, tuple(extensions), framework
        self.lock_files = LockFiles(self.main)
        self.dying_processes = DyingProcesses(self.main, settings.remove_after)
        self.graphs: dict[str, Graph] = {}
        """The definitions that this process has loaded, by id."""

    def step_database(self, value: str | sa.URL, setting: str, prepare: Callable[[Database], None]) -> Database:
        return super().step_database(self.framework.database_url(value), setting, prepare)

    def source_database(self, value: str | sa.URL, setting: str) -> Database:
        return super().source_database(self.framework.database_url(value, read_only=True), setting)

    def read_execution(self, execution_id: int | None = None) -> AbstractContextManager[sa.Connection]:
        """Like `read`, but it also sees what this thread has yet to commit of that execution, or else of any."""
        return self.framework.uncommitted(self, execution_id) or self.read()

    def require_committed(self, execution_id: int, action: str) -> None:
        if self.framework.uncommitted(self, execution_id):
            raise InvalidAction(
                f"Cannot {action} execution {execution_id} inside the transaction that launched it, because it starts "
                "only when that commits. Do this after the transaction."
            )

    def transact_for_caller(self, work: Callable[[RepositoryTransaction], T], execution_id: int | None = None) -> T:
        """Like `transact`, but in the caller's transaction if there is one. Another could wait for its locks for ever.

        `execution_id` names the execution that `work` changes, so that the caller can read the change.
        """
        if (joined := self.framework.change(self, execution_id)) is None:
            return self.transact(work)
        with joined as tx:
            return work(tx)

    def transact(self, work: Callable[[RepositoryTransaction], T], *, wait: bool = True) -> T:
        """Run `work` in a transaction, again if it loses a deadlock, and then offer the units that it made ready."""
        return self.main.once_writable(lambda: self._transact(work, wait))

    def _transact(self, work: Callable[[RepositoryTransaction], T], wait: bool) -> T:
        # A sweep evicts only nodes. For any other process, such as a launcher whose host may vanish, the server must
        # end an idle transaction itself.
        idle_limit = None if connections.owner.get() else self.settings.remove_after

        def attempt(connection: sa.Connection) -> tuple[RepositoryTransaction, T]:
            tx = RepositoryTransaction(self, connection, queues=True)
            result = work(tx)
            tx.before_commit()
            return tx, result

        for tries in range(1, _TRIES + 1):
            try:
                tx, result = self._ready(self.main).transact(attempt, wait=wait, idle_limit=idle_limit)
                break
            except DBAPIError as error:
                if tries == _TRIES or not is_contention(error):
                    raise
        tx.after_commit()
        return result


class Reserver(Protocol):
    """A process that goes on to the next unit itself, as a continuation. The end of one unit then claims the next."""

    def may_go_on(self) -> bool: ...

    def wants(self, offer: Offer) -> bool:
        """Whether it will run a new step, which is then announced to nobody else. The offer has no id yet."""

    def next_owner(self) -> Owner:
        """Who to claim the next unit for. If `reserve` does not follow, that claim is in doubt."""

    def reserve(self, claimed: tuple[Unit, bool] | None) -> None:
        """Called after the commit, with the result of the claim."""


class RepositoryTransaction:
    """One transaction, and what must be announced about it.

    Pass `queues=True` only if its commit comes next, and not a savepoint's release or the commit of another database.
    """

    def __init__(
        self, repository: Repository, connection: sa.Connection, *, can_publish: bool = True, queues: bool = False
    ) -> None:
        self.repository, self.connection, self._queues = repository, connection, queues
        self.can_publish = can_publish
        """False in a caller's transaction whose commit we never see. Its units use the database handler."""
        self.reserver: Reserver | None = None
        self.reserved: tuple[Offer, queued.Answer] | None = None
        """The first new step that `reserver` wanted, and its INSERT. `claims.claim_ahead` must follow."""
        self.unsent: Offer | None = None
        """The partition whose turn for a message has come. If `reserver` wants it, it is claimed instead."""
        self.offers: list[Offer] = []
        self.wakes_nodes = False
        self.follow_ups: set[Callable[[Repository], None]] = set()
        """Called after the commit, if this process sees it. A sweep must make up for any that is not."""

    def send(
        self, statement: sa.Executable, values: Mapping[str, Any], if_no_row: Callable[[], Exception] | None = None
    ) -> queued.Answer:
        """Run a frequent statement, if possible in one round trip with those that follow; see `queued`."""
        answer = queued.send(self.connection, statement, values, if_no_row)
        if not self._queues:
            answer.wait()
        return answer

    def before_commit(self) -> None:
        if self.wakes_nodes and (statement := self.repository.main.dialect.notify_statement(CHANNEL)):
            queued.send_command(self.connection, statement)
            if not self._queues:
                queued.flush(self.connection)

    def after_commit(self) -> None:
        if self.offers:
            self.repository.publish(self.offers)
        for follow_up in self.follow_ups:
            follow_up(self.repository)
