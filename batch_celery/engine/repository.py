"""The repository: its databases, and a change to it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.cluster.liveness import DyingProcesses, LockFiles
from batch_celery.db import connections
from batch_celery.db.database import Database
from batch_celery.db.faults import is_contention
from batch_celery.engine.units import Offer
from batch_celery.model.graph import Graph
from batch_celery.model.settings import Settings
from batch_celery.repository import migrate, schema

T = TypeVar("T")

CHANNEL = "batch_units"
_SETTING = "batch_database_url"
_TRIES = 10


class Repository:
    """`publish` sends offers to the broker. It may lose them: the rows are the truth, and idle nodes look there."""

    def __init__(self, settings: Settings, publish: Callable[[Sequence[Offer]], None]) -> None:
        self.settings, self.publish = settings, publish
        url = connections.parse_url(settings.database_url, _SETTING)
        self.main = self.live = Database(url, _SETTING, settings)
        if self.main.is_sqlite:
            self.live = Database(url.set(database=f"{url.database}-live"), _SETTING, settings)
        self.lock_files = LockFiles(self.main)
        self.dying_processes = DyingProcesses(self.main, settings.remove_after)
        self.graphs: dict[str, Graph] = {}
        self._others: dict[sa.URL, Database] = {}
        self._id: str | None = None

    @property
    def id(self) -> str:
        """What tells this repository from any other. The first call creates or checks the tables."""
        if self._id is None:
            for database, parts in self._parts():
                migrate.ensure(database, parts)
            with self.main.connect() as connection:
                self._id = connection.execute(sa.select(schema.repository.c.id)).scalar_one()
        return self._id

    def is_known_as(self, repository_id: str) -> bool:
        """Compare ids without touching the database."""
        return repository_id == self._id

    def upgrade(self) -> str | None:
        """Migrate the tables, and return the revision that they had."""
        found = [migrate.upgrade(database, parts) for database, parts in self._parts()]
        return found[0]

    def read(self) -> AbstractContextManager[sa.Connection]:
        """A connection outside any transaction."""
        return self._ready(self.main).connect()

    def read_live(self) -> AbstractContextManager[sa.Connection]:
        """The same for the tables of nodes, stop requests and events."""
        return self._ready(self.live).connect()

    def live_beside(self, main: sa.Connection) -> AbstractContextManager[sa.Connection]:
        """`read_live` for a caller who already has a connection, which serves unless this is SQLite."""
        return nullcontext(main) if self.live is self.main else self.read_live()

    def transact(self, work: "Callable[[RepositoryTransaction], T]", *, wait: bool = True) -> T:
        """Run `work` in a transaction, again if it loses a deadlock, and then offer the units that it made ready."""
        return self.main.once_writable(lambda: self._transact(work, wait))

    def _transact(self, work: "Callable[[RepositoryTransaction], T]", wait: bool) -> T:
        # No sweep can evict a process that is not a node, such as a launcher whose host has vanished.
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

    def other(self, value: str | sa.URL, setting: str, prepare: Callable[[Database], None]) -> Database:
        """The database of a step's `database=`, which `prepare` sets up once. It may be the repository's own."""
        url = connections.parse_url(value, setting)
        if url == self.main.url:
            return self.main
        if url not in self._others:
            database = Database(url, setting, self.settings)
            prepare(database)
            self._others.setdefault(url, database)
        return self._others[url]

    def close(self) -> None:
        for database in {self.main, self.live, *self._others.values()}:
            database.close()

    def _ready(self, database: Database) -> Database:
        _ = self.id
        return database

    def _parts(self) -> list[tuple[Database, set[str]]]:
        if self.live is self.main:
            return [(self.main, {"main", "live"})]
        return [(self.main, {"main"}), (self.live, {"live"})]


class RepositoryTransaction:
    """One transaction, and what must be announced about it."""

    def __init__(
        self,
        repository: Repository,
        connection: sa.Connection,
        *,
        can_publish: bool = True,
        wants: Callable[[Offer], bool] | None = None,
    ) -> None:
        self.repository, self.connection = repository, connection
        self.can_publish = can_publish
        """False in a caller's transaction, whose commit we never see. Its units are claimed from the database."""
        self.wants = wants
        """Whether this process would run a new step itself. The first that it would becomes `kept`."""
        self.kept: Offer | None = None
        self.offers: list[Offer] = []
        self.wakes_nodes = False

    def before_commit(self) -> None:
        if self.wakes_nodes and self.repository.main.is_postgresql:
            self.connection.exec_driver_sql(f"NOTIFY {CHANNEL}")

    def after_commit(self) -> None:
        if self.offers:
            self.repository.publish(self.offers)
