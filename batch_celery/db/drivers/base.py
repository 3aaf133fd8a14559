"""What the connections of all drivers have in common."""

import threading
import time
from collections.abc import Collection, Iterator
from typing import Any, ClassVar

import sqlalchemy as sa

from batch_celery.db.drivers import setting_log
from batch_celery.db.drivers.effects import ChangeScope, effect_of
from batch_celery.db.drivers.queues import StatementQueue
from batch_celery.db.sql_text import STANDARD, Syntax
from batch_celery.model.raising import contextmanager

_FORGET_ROUTINES_AFTER = 60.0


class Routines:
    """Caches which names are stored routines in one database. The server is asked at most once a minute per name."""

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
    """The base class of our connections.

    A connection is *lent* while a step's code may use it. It then looks at each statement, to see whether that changes
    the session. If one did, the connection is closed afterwards and does not go back to the pool.
    """

    syntax: ClassVar[Syntax] = STANDARD
    routines: Routines
    lent = False
    altered = ChangeScope.NOTHING
    """For how long the step's changes to the session last."""
    asked_read_only = False
    """The step itself asked for a read-only transaction, so a refused write is no sign of a demoted primary."""
    idle_since = 0.0
    thread: int | None = None
    """The thread that it is lent to. None once another thread has used it too."""

    @classmethod
    def default_arguments(cls) -> dict[str, object]:
        """What to connect with, unless the URL says otherwise."""
        return {}

    @classmethod
    def prepare_engine(cls, engine: sa.Engine) -> None:
        """Add the event listeners that this driver needs to a new SQLAlchemy engine."""

    def note(self, statement: str, parameters: Any = None) -> None:
        """Take note of a statement that is about to run."""
        if not self.lent:
            return
        if self.thread != threading.get_ident():
            self.thread = None
        effect = effect_of(statement, self.syntax)
        if effect.is_setting:
            setting_log.record(statement, parameters)
        self.asked_read_only |= effect.read_only
        if self.altered is not ChangeScope.SESSION:
            calls_routine = effect.calls and self.routines.include_any(effect.calls, self)
            self.altered = ChangeScope.SESSION if calls_routine else max(self.altered, effect.lasts)

    def lend(self) -> None:
        self.lent, self.thread = True, threading.get_ident()

    def take_back(self) -> bool:
        """End the loan, and return whether the connection can be used again."""
        if self.altered is ChangeScope.SESSION:
            return False
        self.lent, self.altered, self.asked_read_only = False, ChangeScope.NOTHING, False
        return True

    @contextmanager
    def own_statements(self) -> Iterator[None]:
        """Run the library's statements on a lent connection, with the step's session settings suspended."""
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
        """Put the library's session settings in force, and the step's back afterwards."""
        yield

    def stored_routines(self, names: Collection[str]) -> Collection[str]:
        """Those of the lower-case names that are stored routines which could change the session."""
        return ()

    def statement_queue(self) -> StatementQueue | None:
        """Where the library's statements can wait to be sent together. None if each must be sent by itself now."""
        return None

    def begin_statement(self) -> str:
        """Get ready for a transaction that we can write in, and return the statement that begins it."""
        raise NotImplementedError

    def has_transaction(self) -> bool:
        """Whether the server has a transaction open."""
        raise NotImplementedError

    def only_reads(self) -> bool:
        """Whether a step has made the open transaction read-only before anything was written in it."""
        return False

    def is_free(self) -> bool:
        """Whether the library could run a query now, without disturbing the step's own statements."""
        return False
