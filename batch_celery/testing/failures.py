"""Failing a chunk step at a chosen item."""

import json
import os
import signal
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from batch_celery.errors import StepError
from batch_celery.model.raising import contextmanager
from batch_celery.model.results import Counts, SkippedItem
from batch_celery.model.settings import LOCAL
from batch_celery.runtime import execute
from batch_celery.runtime.chunk.calls.loop import CallLoop
from batch_celery.runtime.chunk.loop import ChunkLoop
from batch_celery.runtime.chunk.open_chunk import OpenChunk


class InjectedFailure(StepError):
    """What `fail_at` raises in a step. It is never skipped or retried."""


class Failures:
    """Each planned failure is a file, so that workers see it. It happens once, in the process that removes the file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def planned(self, step: str, item: int, partition: str | None, *, kill: bool) -> Iterator[None]:
        draft = self.folder / uuid.uuid4().hex
        draft.write_text(json.dumps({"step": step, "item": item, "partition": partition, "kill": kill}))
        path = draft.rename(draft.with_suffix(".failure"))
        try:
            yield
            if path.exists():
                raise AssertionError(
                    f"No chunk step named {step!r} reached item {item:,}"
                    + ("" if partition is None else f" in partition {partition!r}")
                    + ", so nothing was made to fail. Items count from 1 in each partition, and a launched job must "
                    "be waited for inside the `with` block."
                )
        finally:
            path.unlink(missing_ok=True)

    def ahead_of(self, step: str, partition: str | None, consumed: int) -> list[tuple[Path, dict[str, Any]]]:
        found = []
        for path in self.folder.glob("*.failure"):
            try:
                plan = json.loads(path.read_text())
            except FileNotFoundError:
                continue
            if plan["step"] == step and plan["partition"] in (None, partition) and plan["item"] > consumed:
                found.append((path, plan))
        return sorted(found, key=lambda each: each[1]["item"])

    @contextmanager
    def enforced(self) -> Iterator[None]:
        with (
            mock.patch.object(execute, "ChunkLoop", type("Loop", (FailingLoop,), {"failures": self})),
            mock.patch.object(execute, "CallLoop", type("Loop", (FailingLoop, CallLoop), {"failures": self})),
        ):
            yield


class FailingLoop(ChunkLoop):
    failures: Failures

    def _fill(self, chunk: OpenChunk, size: int) -> None:
        unit, consumed = self.claim.unit, self.claim.checkpoint.consumed
        self._ahead = self.failures.ahead_of(unit.step_name, unit.partition_name, consumed)
        # A test's whole input may fit in one chunk. Nothing would commit, and the restart would prove nothing.
        if self._ahead and self.step.size is None:
            size = min(size, max(1, self._ahead[0][1]["item"] - 1 - consumed))
        super()._fill(chunk, size)

    def _commit(
        self, counts: Counts, skipped: list[SkippedItem], while_fenced: Callable[[], None] | None = None
    ) -> None:
        for path, plan in self._ahead:
            if plan["item"] <= self.claim.checkpoint.consumed:
                try:
                    path.unlink()
                except FileNotFoundError:
                    continue
                self._fail(plan)
        super()._commit(counts, skipped, while_fenced)

    def _fail(self, plan: dict[str, Any]) -> None:
        # This is the worst moment to fail: everything is written and nothing is committed.
        self.writer.flush()
        if not plan["kill"]:
            raise InjectedFailure(f"The test made step {plan['step']!r} fail at item {plan['item']:,}.")
        if self.claim.unit.handler == LOCAL:
            raise StepError("kill=True would kill the test itself. Start a worker, and launch() the job.")
        os.kill(os.getpid(), signal.SIGKILL)
