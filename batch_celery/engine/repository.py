"""The repository as the engine uses it, and one transaction on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.cluster.liveness import DyingProcesses, LockFiles
from batch_celery.db import connections
from batch_celery.db.faults import is_contention
from batch_celery.engine.units import Offer
from batch_celery.model.graph import Graph
from batch_celery.model.settings import Settings
from batch_celery.repository.storage import Storage

if TYPE_CHECKING:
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
        self, settings: Settings, publish: Callable[[Sequence[Offer]], None], extensions: Sequence[Extension]
    ) -> None:
        super().__init__(settings)
        self.publish, self.extensions = publish, tuple(extensions)
        self.lock_files = LockFiles(self.main)
        self.dying_processes = DyingProcesses(self.main, settings.remove_after)
        self.graphs: dict[str, Graph] = {}
        """The definitions that this process has loaded, by id."""

    def transact(self, work: Callable[[RepositoryTransaction], T], *, wait: bool = True) -> T:
        """Run `work` in a transaction, again if it loses a deadlock, and then offer the units that it made ready."""
        return self.main.once_writable(lambda: self._transact(work, wait))

    def _transact(self, work: Callable[[RepositoryTransaction], T], wait: bool) -> T:
        # A sweep evicts only nodes. For any other process, such as a launcher whose host may vanish, the server must
        # end an idle transaction itself.
        idle_limit = None if connections.owner.get() else self.settings.remove_after
        for tries in range(1, _TRIES + 1):
            try:
                with self._ready(self.main).transaction(wait=wait, idle_limit=idle_limit) as connection:
                    tx = RepositoryTransaction(self, connection)
                    result = work(tx)
                    tx.before_commit()
                break
            except DBAPIError as error:
                if tries == _TRIES or not is_contention(error):
                    raise
        tx.after_commit()
        return result


class Reserver(Protocol):
    """A process that may run a new step itself, as a continuation. The step is then announced to nobody else."""

    def wants(self, offer: Offer) -> bool:
        """Asked before the step's row is inserted, so the offer has no id yet."""

    def reserve(self, offer: Offer) -> None:
        """Called after the commit, with the first step that it wanted."""


class RepositoryTransaction:
    """One transaction, and what must be announced about it."""

    def __init__(
        self,
        repository: Repository,
        connection: sa.Connection,
        *,
        can_publish: bool = True,
        reserver: Reserver | None = None,
    ) -> None:
        self.repository, self.connection, self.reserver = repository, connection, reserver
        self.can_publish = can_publish
        """False in a caller's transaction, since we never see it commit. Its units use the database handler."""
        self.reserved: Offer | None = None
        self.offers: list[Offer] = []
        self.wakes_nodes = False

    def before_commit(self) -> None:
        if self.wakes_nodes:
            self.repository.main.dialect.notify(self.connection, CHANNEL)

    def after_commit(self) -> None:
        if self.reserver is not None and self.reserved is not None:
            self.reserver.reserve(self.reserved)
        if self.offers:
            self.repository.publish(self.offers)
