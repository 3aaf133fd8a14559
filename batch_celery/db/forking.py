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
from typing import Protocol

from sqlalchemy import Engine

from batch_celery.model.raising import contextmanager


class Inheritable(Protocol):
    def disown(self) -> None:
        """Let go of the parent's socket, without a word to the server."""


_connections: weakref.WeakSet[Inheritable] = weakref.WeakSet()
_inherited: list[Inheritable] = []
"""Keeps those connections alive during a fork, so that none is collected before the child has disowned it."""
_engines: weakref.WeakKeyDictionary[Engine, bool] = weakref.WeakKeyDictionary()
"""Each SQLAlchemy engine, with whether its database runs inside this process, as SQLite does."""
_changed = threading.Condition()
_forking = False


class ForkGuard:
    """While a thread has taken it, a fork in any other thread waits, for up to `longest_wait` seconds."""

    def __init__(self, longest_wait: float) -> None:
        self.longest_wait = longest_wait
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
        """Inside `taken`: allow forks for a while, as when the thread sleeps and holds no lock."""
        self._release()
        try:
            yield
        finally:
            self._take()

    def _take(self) -> None:
        thread = threading.get_ident()
        with _changed:
            _changed.wait_for(lambda: not _forking or any(thread in guard.threads for guard in _GUARDS))
            self.threads[thread] += 1

    def _release(self) -> None:
        with _changed:
            self.threads -= Counter([threading.get_ident()])
            _changed.notify_all()

    def wait_for_others(self) -> None:
        _changed.wait_for(lambda: self.threads.keys() <= {threading.get_ident()}, self.longest_wait)


# Background work that takes longer than this is waiting for the network. A fork that waited with it would hold up the
# heartbeat.
background_work = ForkGuard(longest_wait=3.0)
embedded_database_use = ForkGuard(longest_wait=15.0)
_GUARDS = (background_work, embedded_database_use)


def watch(engine: Engine, *, is_embedded: bool) -> None:
    with _changed:
        _engines[engine] = is_embedded


def disown_in_children(connection: Inheritable) -> None:
    """For a driver that ends its session when it is collected, in whichever process."""
    with _changed:
        _connections.add(connection)


def _before() -> None:
    global _forking
    _changed.acquire()
    _forking = True
    for guard in _GUARDS:
        guard.wait_for_others()
    for engine, is_embedded in _engines.items():
        if is_embedded:
            engine.dispose()
    _inherited.extend(_connections)


def _in_parent() -> None:
    global _forking
    _forking = False
    _inherited.clear()
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed, _forking
    _changed, _forking = threading.Condition(), False
    for guard in _GUARDS:
        guard.threads.clear()
    while _inherited:
        _inherited.pop().disown()
    _connections.clear()
    for engine in _engines:
        engine.dispose(close=False)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
