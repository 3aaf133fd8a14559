"""What is to be called once the step's work has committed, or once it has been undone."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterator

from batch_celery.db.connections import interruptions
from batch_celery.db.sql_text import BLANK, FLAGS
from batch_celery.errors import StepError
from batch_celery.model.raising import contextmanager

log = logging.getLogger("batch_celery")

Callback = Callable[[], object]

_SAVEPOINT = re.compile(rf"{BLANK}(SAVEPOINT|RELEASE|ROLLBACK\s+TO)\s+(?:SAVEPOINT\s+)?[\"`]?(\w+)", FLAGS)


class Callbacks:
    """Its length is a mark in the open transaction. `undo` goes back to such a mark."""

    def __init__(self, step: str) -> None:
        self._step = step
        self._pending: list[tuple[Callback | None, Callback | None]] = []
        self._savepoints: dict[str, int] = {}
        """The mark of each savepoint that user code has set."""
        self._due: deque[Callback] = deque()
        self._is_running = False

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, *, on_commit: Callback | None = None, on_undo: Callback | None = None) -> None:
        self._pending.append((on_commit, on_undo))

    def note(self, statement: str) -> None:
        """Follow user code's savepoints. One library's rollback undoes what the others did on the connection too."""
        if found := _SAVEPOINT.match(statement):
            verb, name = found[1].upper(), found[2]
            if verb == "SAVEPOINT":
                self._savepoints[name] = len(self)
            elif verb == "RELEASE":
                self._savepoints.pop(name, None)
            else:
                self.undo(self._savepoints.get(name, len(self)))

    def undo(self, mark: int = 0) -> None:
        while len(self) > mark:
            if on_undo := self._pending.pop()[1]:
                on_undo()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keep the callbacks through a rollback. They were added before the transaction began."""
        pending, self._pending = self._pending, []
        try:
            yield
        finally:
            self._pending = pending

    def waiting_for_commit(self) -> list[Callback]:
        return [on_commit for on_commit, _ in self._pending if on_commit]

    def note_commit(self) -> None:
        self._due += self.waiting_for_commit()
        self._pending.clear()
        self._savepoints.clear()

    def run_due(self) -> None:
        """Call what has committed. An error is only logged, since repeating the work would do it twice."""
        self._is_running = True
        try:
            while self._due:
                callback = self._due.popleft()
                try:
                    callback()
                except tuple(interruptions):
                    raise
                except Exception:
                    log.exception("Step %r has committed, but its on_commit callback %r failed.", self._step, callback)
        finally:
            self._is_running = False

    def check_not_running(self) -> None:
        if self._is_running:
            raise StepError(
                f"An on_commit callback of step {self._step!r} used the step's transaction, which has already "
                "committed. Do that work in the step itself."
            )
