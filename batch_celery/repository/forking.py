"""Keeps database connections from crossing a fork.

A worker forks new pool processes while its own threads use the database. A child must not touch the parent's
sockets. Nor may it inherit an open SQLite connection: SQLite would believe that it holds the parent's file locks.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine

_FORK_WAIT = 15.0

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_sqlite_users: Counter[int] = Counter()
_changed = threading.Condition()
_forking = False


def watch(engine: Engine) -> None:
    with _changed:
        _engines.add(engine)


@contextmanager
def using_sqlite() -> Iterator[None]:
    """Hold off forks by other threads for as long as a connection is in use."""
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: not _forking or thread in _sqlite_users)
        _sqlite_users[thread] += 1
    try:
        yield
    finally:
        with _changed:
            _sqlite_users[thread] -= 1
            if _sqlite_users[thread] <= 0:
                del _sqlite_users[thread]
                _changed.notify_all()


def _before() -> None:
    global _forking
    _changed.acquire()
    _forking = True
    _changed.wait_for(lambda: _sqlite_users.keys() <= {threading.get_ident()}, _FORK_WAIT)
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
    _sqlite_users.clear()
    for engine in _engines:
        engine.dispose(close=False)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
