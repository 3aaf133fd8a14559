"""Keeps connections and locks from crossing a fork.

A worker forks new pool processes while its own threads are at work. A child must not touch the parent's sockets. It
must not inherit an open SQLite connection, since SQLite would believe that it holds the parent's file locks. Nor may it
inherit a lock that one of those threads holds, such as that of an import in progress, since nothing would release it.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_changed = threading.Condition()
_forking = False


class Hold:
    """A reason for another thread's fork to wait, for up to `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.threads: Counter[int] = Counter()

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._take()
        try:
            yield
        finally:
            self._release()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Inside `taken`: a wait during which the thread holds nothing."""
        self._release()
        try:
            yield
        finally:
            self._take()

    def _take(self) -> None:
        thread = threading.get_ident()
        with _changed:
            _changed.wait_for(lambda: not _forking or any(thread in hold.threads for hold in _HOLDS))
            self.threads[thread] += 1

    def _release(self) -> None:
        with _changed:
            self.threads -= Counter([threading.get_ident()])
            _changed.notify_all()

    def wait_for_others(self) -> None:
        _changed.wait_for(lambda: self.threads.keys() <= {threading.get_ident()}, self.patience)


# Work that takes longer than this is waiting on the network, and the heartbeat must not wait with it.
background_work = Hold(patience=3.0)
sqlite_use = Hold(patience=15.0)
_HOLDS = (background_work, sqlite_use)


def watch(engine: Engine) -> None:
    with _changed:
        _engines.add(engine)


def _before() -> None:
    global _forking
    _changed.acquire()
    _forking = True
    for hold in _HOLDS:
        hold.wait_for_others()
    for engine in _engines:
        if engine.dialect.name == "sqlite":
            engine.dispose()


def _in_parent() -> None:
    global _forking
    _forking = False
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed, _forking
    _changed, _forking = threading.Condition(), False
    for hold in _HOLDS:
        hold.threads.clear()
    for engine in _engines:
        engine.dispose(close=False)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
