"""What the connections of all drivers have in common."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from batch_celery.db.drivers import recording
from batch_celery.db.drivers.effects import Lasts, effect_of

_FORGET_ROUTINES_AFTER = 60.0


class Routines:
    """Which names are those of stored routines in one database. Asked once a minute at most for each name."""

    def __init__(self) -> None:
        self._stored: dict[str, bool] = {}
        self._since = 0.0

    def include_any(self, names: frozenset[str], driver: "Driver") -> bool:
        if (moment := time.monotonic()) - self._since > _FORGET_ROUTINES_AFTER:
            self._stored, self._since = {}, moment
        stored = self._stored
        if unknown := names.difference(stored):
            found = driver.stored_routines(unknown)
            stored.update({name: name in found for name in unknown})
        return any(stored[name] for name in names)


class Driver:
    """A connection that is *lent* runs a step's statements. It is closed afterwards if they changed its session."""

    is_mysql: ClassVar[bool] = False
    routines: Routines
    lent = False
    altered = Lasts.NOTHING
    asked_read_only = False
    thread: int | None = None
    """The thread that it is lent to. None once another has used it too."""

    def note(self, statement: str, parameters: Any = None) -> None:
        """Take note of a statement that is about to run."""
        if not self.lent:
            return
        if self.thread != threading.get_ident():
            self.thread = None
        effect = effect_of(statement, mysql=self.is_mysql)
        if effect.is_setting:
            recording.record(statement, parameters)
        self.asked_read_only |= effect.read_only
        if self.altered is not Lasts.SESSION:
            calls_routine = effect.calls and self.routines.include_any(effect.calls, self)
            self.altered = Lasts.SESSION if calls_routine else max(self.altered, effect.lasts)

    def lend(self) -> None:
        self.lent, self.thread = True, threading.get_ident()

    def take_back(self) -> bool:
        """End the loan, and return whether the connection can be used again."""
        if self.altered is Lasts.SESSION:
            return False
        self.lent, self.altered, self.asked_read_only = False, Lasts.NOTHING, False
        return True

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Run our own statements on a lent connection, under our own settings."""
        if not self.lent:
            yield
            return
        self.lent = False
        try:
            with self.usual_settings():
                yield
        finally:
            self.lent = True

    @contextmanager
    def usual_settings(self) -> Iterator[None]:
        yield

    def stored_routines(self, names: Collection[str]) -> Collection[str]:
        return ()

    def begin_statement(self) -> str:
        """Get ready for a transaction that we can write in, and return the statement that begins it."""
        raise NotImplementedError

    def has_transaction(self) -> bool:
        raise NotImplementedError

    def only_reads(self) -> bool:
        """Whether a step has made the open transaction read-only before anything was written in it."""
        return False

    def is_free(self) -> bool:
        """Whether a query of ours could run now, between a step's own statements."""
        return False
