"""The databases that hold the repository's tables."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import sqlalchemy as sa

from batch_celery.db import connections
from batch_celery.db.database import Database
from batch_celery.errors import InvalidAction
from batch_celery.model.settings import Settings
from batch_celery.repository import migrate, schema
from batch_celery.repository.columns import now

_SETTING = "batch_database_url"


class Storage:
    """The repository's databases.

    `main` has the jobs. `live` has the nodes, stop requests and events. They are the same database, unless that has
    only one writer.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        url = connections.parse_url(settings.database_url, _SETTING)
        self.main = self.live = Database(url, _SETTING, settings)
        if self.main.dialect.has_one_writer:
            # A second file, so that a step's long transaction holds up no heartbeat.
            self.live = Database(url.set(database=f"{url.database}-live"), _SETTING, settings)
        self._others: dict[sa.URL, Database] = {}
        self._sources: dict[sa.URL, Database] = {}
        self._id: str | None = None

    @property
    def id(self) -> str:
        """The id that tells this repository from any other. The first use creates or checks the tables."""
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
        if migrate.is_outdated(self.main) and migrate.is_outdated(self.live):
            self._require_no_live_nodes()
        found = [migrate.upgrade(database, parts) for database, parts in self._parts()]
        return found[0]

    def read(self) -> AbstractContextManager[sa.Connection]:
        """A connection outside any transaction."""
        return self._ready(self.main).connect()

    def connect_live(self) -> AbstractContextManager[sa.Connection]:
        """A connection outside any transaction, for reading or writing nodes, stop requests and events."""
        return self._ready(self.live).connect()

    def live_beside(self, main: sa.Connection) -> AbstractContextManager[sa.Connection]:
        """Like `connect_live`, but uses the caller's connection to `main` if the two databases are the same."""
        return nullcontext(main) if self.live is self.main else self.connect_live()

    def step_database(self, value: str | sa.URL, setting: str, prepare: Callable[[Database], None]) -> Database:
        """A step database, which `prepare` sets up on first use. Returns `main` if the URL is the repository's."""
        url = connections.parse_url(value, setting)
        key = connections.without_driver(url)
        if key == connections.without_driver(self.main.url):
            return self.main
        if key not in self._others:
            database = Database(url, setting, self.settings)
            prepare(database)
            self._others.setdefault(key, database)
        return self._others[key]

    def source_database(self, value: str | sa.URL, setting: str) -> Database:
        """A database that is only read. Nothing is set up in it."""
        url = connections.parse_url(value, setting)
        if url not in self._sources:
            self._sources.setdefault(url, Database(url, setting, self.settings, read_only=True))
        return self._sources[url]

    def close(self) -> None:
        for database in {self.main, self.live, *self._others.values(), *self._sources.values()}:
            database.close()

    def _require_no_live_nodes(self) -> None:
        """A node checks the revision only when it starts, so one that is running would go on with the new tables."""
        nodes, limit = schema.nodes, self.settings.remove_after
        query = sa.select(nodes.c.name).where(nodes.c.heartbeat_at > now(-limit)).distinct().order_by(nodes.c.name)
        with self.live.connect() as connection:
            names = connection.scalars(query).all()
        if names:
            raise InvalidAction(
                f"Cannot migrate {self.main} while an earlier version of batch-celery is running on "
                f"{', '.join(names)}. Stop every worker and job.run first. One that was killed counts as running "
                f"for {limit:g} s."
            )

    def _ready(self, database: Database) -> Database:
        _ = self.id
        return database

    def _parts(self) -> list[tuple[Database, set[str]]]:
        if self.live is self.main:
            return [(self.main, {"main", "live"})]
        return [(self.main, {"main"}), (self.live, {"live"})]
