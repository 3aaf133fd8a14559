"""Skipping the waits of a sandbox's steps. What was skipped is in a file, so that workers share it."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from unittest import mock

from batch_celery.api.arrivals.looking import Look
from batch_celery.engine import sleeping
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.model.raising import contextmanager
from batch_celery.model.waits import Wait
from batch_celery.runtime.context import claim_of, current_step


class SkippedWaits:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "waits.jsonl"

    def switch_on(self) -> None:
        self._file.touch()

    def all(self, unit_id: int | None = None) -> list[Wait]:
        # The last line may be half written.
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        return [Wait(seconds, reason) for unit, seconds, reason in map(json.loads, lines) if unit_id in (None, unit)]

    @contextmanager
    def enforced(self) -> Iterator[None]:
        real_sleep, real_clock = sleeping.put_to_sleep, Look.clock

        def put_to_sleep(tx: RepositoryTransaction, unit: Unit, wait: Wait, stage: str) -> None:
            if self._file.exists():
                with self._file.open("a") as file:
                    file.write(json.dumps([unit.id, wait.seconds, wait.reason]) + "\n")
                wait = Wait(0, wait.reason)
            real_sleep(tx, unit, wait, stage)

        def clock(look: Look) -> datetime:
            """For a `WaitForFile`, the skipped time has passed."""
            skipped = self.all(claim_of(current_step()).unit.id)
            return real_clock(look) + timedelta(seconds=sum(wait.seconds for wait in skipped))

        with mock.patch.object(sleeping, "put_to_sleep", put_to_sleep), mock.patch.object(Look, "clock", clock):
            yield
