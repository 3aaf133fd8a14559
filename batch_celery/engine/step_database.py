"""Exactly-once commits for a step whose data is in a step database, apart from the repository.

The step database has one row for each unfinished step or partition. The row holds the fence and the latest commit. Each
commit is made there first and in the repository right afterwards. So the repository is at most one commit behind, and a
new owner copies that commit over before it reads.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.database import Database
from batch_celery.db.faults import NoConnection, is_contention
from batch_celery.errors import RepositoryUnavailable, Superseded
from batch_celery.repository import migrate
from batch_celery.repository.columns import TABLE_OPTIONS, Timestamp, now, upsert
from batch_celery.repository.json_columns import Json

checkpoints = sa.Table(
    "batch_checkpoint",
    sa.MetaData(),
    sa.Column("step_key", sa.String(64), primary_key=True),
    sa.Column("fence", sa.BigInteger, nullable=False),
    # The runtime gives this object its keys and its version.
    sa.Column("last_commit", Json),
    sa.Column("updated_at", Timestamp, nullable=False),
    **TABLE_OPTIONS,
)


def prepare(database: Database) -> None:
    try:
        _create_if_missing(database)
    except NoConnection:
        raise
    except RepositoryUnavailable:
        # The step has not begun, so a dropped connection need not cost it its claim.
        _create_if_missing(database)


def _create_if_missing(database: Database) -> None:
    with database.connect() as connection:
        if sa.inspect(connection).has_table(checkpoints.name):
            return
    with migrate.schema_lock(database) as connection:
        checkpoints.create(connection, checkfirst=True)


@dataclass(frozen=True)
class Fence:
    """One claim's hold on its row in batch_checkpoint."""

    database: Database
    step_key: str
    height: int
    """Higher for each later claim of the same work."""

    def take(self) -> dict[str, Any] | None:
        """Shut every earlier owner out, and return the last commit that any of them made.

        Each statement commits by itself, so that a process which freezes here holds no lock.
        """
        return self.database.once_writable(self._take)

    def _take(self) -> dict[str, Any] | None:
        row = checkpoints.c.step_key == self.step_key
        mine = {"fence": self.height, "updated_at": now()}
        while True:
            try:
                with self.database.connect() as connection:
                    upsert(connection, checkpoints, {"step_key": self.step_key}, mine)
                    lower = checkpoints.c.fence <= self.height
                    connection.execute(checkpoints.update().where(row, lower).values(mine))
                    found = connection.execute(sa.select(checkpoints).where(row)).first()
                # Try again if the row is gone. The owner of the step's earlier stage may have removed it just now.
                if found is not None:
                    self._check(found.fence == self.height)
                    last_commit: dict[str, Any] | None = found.last_commit
                    return last_commit
            except DBAPIError as error:
                if not is_contention(error):
                    raise

    def record(self, connection: sa.Connection, commit: object | None) -> None:
        """In the step's transaction: store `commit` in the row. Raises Superseded if a later owner has the row."""
        update = checkpoints.update().filter_by(step_key=self.step_key, fence=self.height).values(updated_at=now())
        self._check(connection.execute(update if commit is None else update.values(last_commit=commit)).rowcount == 1)

    def remove(self) -> None:
        """Delete the row, once the repository has recorded that the work has ended.

        From then on the repository's own fence is enough. A row that stays behind does no harm.
        """
        with suppress(RepositoryUnavailable, DBAPIError), self.database.connect() as connection:
            connection.execute(checkpoints.delete().filter_by(step_key=self.step_key, fence=self.height))

    def _check(self, is_ours: bool) -> None:
        if not is_ours:
            raise Superseded(f"A later owner has taken over this step in {self.database}.")
