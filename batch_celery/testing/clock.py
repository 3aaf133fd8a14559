"""The clock of a sandbox's schedules. Its time is in a file, for workers to read."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from unittest import mock

import sqlalchemy as sa

from batch_celery.api.schedule import Schedule
from batch_celery.batch import Batch
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.model.raising import contextmanager
from batch_celery.schedules import advancing, registering
from batch_celery.schedules.clock import Clock
from batch_celery.schedules.store import cursors


class _NothingDue(Exception):
    pass


class SetClock(Clock):
    """It stands still at the time that it was last set to. Until it is set, no schedule is registered."""

    runs_by_itself = False

    def __init__(self, batch: Batch, folder: Path) -> None:
        self._batch, self._file = batch, folder / "time.txt"

    def now(self, connection: sa.Connection) -> datetime:
        return datetime.fromisoformat(self._file.read_text()) if self._file.exists() else super().now(connection)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        with mock.patch.object(self._batch.schedules.extension, "clock", self):
            yield

    def set(self, moment: datetime, *, here: bool) -> None:
        """Move the clock and wake every cursor. With `here`, run what is due in this thread."""
        staged = self._file.with_suffix(".new")
        staged.write_text(moment.astimezone(UTC).isoformat())
        staged.replace(self._file)
        self._batch.repository.transact(self._wake)
        while here and any(self._run(schedule, cursor_id) for schedule, cursor_id in self._live()):
            pass
        if here:
            self._batch.launcher.run_errands()

    def _wake(self, tx: RepositoryTransaction) -> None:
        for job in self._batch.jobs.values():
            for schedule in job.schedules.values():
                registering.adopt(tx, self, schedule, force=False)
        for cursor in cursors.find(tx.connection, backfills=True):
            if cursor.is_live:
                advancing.wake(tx, cursor)

    def _live(self) -> list[tuple[Schedule, int]]:
        with self._batch.repository.read() as connection:
            found = cursors.find(connection) + cursors.find(connection, backfills=True)
        own = {(job.name, name): each for job in self._batch.jobs.values() for name, each in job.schedules.items()}
        return [(own[key], each.id) for each in found if each.is_live and (key := (each.job_name, each.name)) in own]

    def _run(self, schedule: Schedule, cursor_id: int) -> bool:
        """Run the cursor's next launch to its end. False if it has none."""
        with suppress(_NothingDue):
            self._batch.launcher.run_launched(partial(self._launch, schedule, cursor_id))
            return True
        return False

    def _launch(self, schedule: Schedule, cursor_id: int, runner: str) -> int:
        advance = advancing.Advance(self._batch.repository, self, schedule, cursor_id, runner)
        while advance.run() and not advance.launched:
            pass
        if not advance.launched:
            raise _NothingDue
        return advance.launched[0]
