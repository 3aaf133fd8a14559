"""Stops user code just before it reaches outside the step's transaction.

It uses the profiling hook, because audit events miss a write to a socket or a file that is already open. That slows
the code down, so it is used only while a chunk is repeated.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import sqlalchemy as sa

from batch_celery.model.raising import contextmanager

_EXECUTES = {"execute", "executemany", "executescript", "copy", "stream"}
_FILE = {"open", "write", "writelines", "writerow", "writerows"}
_BUILT_IN = {
    "_socket": {"connect", "connect_ex", "send", "sendall", "sendto", "sendmsg"},
    "_ssl": {"write"},
    "io": _FILE,
    "_io": _FILE,
    "_csv": _FILE,
    "posix": {"open", "write", "rename", "replace", "remove", "unlink", "link", "system", "fork", "posix_spawn"},
    "_posixsubprocess": {"fork_exec"},
    "_thread": {"start_new_thread", "start_joinable_thread"},
    "_queue": {"put", "put_nowait"},
    "sqlite3": _EXECUTES,
    "psycopg2.extensions": _EXECUTES | {"callproc", "copy_expert", "copy_from"},
    "_mysql": {"query"},
    "MySQLdb._mysql": {"query"},
}
_NAMES = set().union(*_BUILT_IN.values())
_IN_MEMORY = ("StringIO", "BytesIO")
# Prefixes of module names. Nothing counts as an outside effect while one of these is on the stack.
_HARMLESS_CALLERS = (
    *("logging", "warnings", "traceback", "importlib", "_frozen_importlib", "zoneinfo", "pytz", "gettext"),
    *("batch_celery.runtime.context", "batch_celery.runtime.transaction", "batch_celery.db.step_connections"),
    "batch_celery.runtime.app_sessions.probe",
    *("batch_celery.django.orm.cursor", "batch_celery.django.orm.joined", "batch_celery.django.orm.probe"),
)


class OutsideEffect(BaseException):
    """It is not an Exception, so that no retry, skip or `except Exception` in user code can catch it."""


@contextmanager
def no_outside_effects(is_own: Callable[[sa.Connection], bool]) -> Iterator[None]:
    """Raise `OutsideEffect` in place of any call to a socket, a file, a process, a thread or another connection."""
    outer, earlier = set(_callers(sys._getframe())), sys.getprofile()
    tracer = sys.gettrace()
    stopped: list[OutsideEffect] = []

    def is_harmless(frame: FrameType) -> bool:
        module = frame.f_globals.get("__name__", "")
        if module == "sqlalchemy.engine.base" and isinstance(connection := frame.f_locals.get("self"), sa.Connection):
            return is_own(connection)
        return frame.f_code.co_name == "__del__" or module.startswith(_HARMLESS_CALLERS)

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _NAMES:
            effect = _built_in_effect(function)
        elif event == "call" and frame.f_code.co_name in _EXECUTES:
            # This driver does its I/O in compiled code, which the hook does not see.
            effect = "psycopg's execute()" if frame.f_globals.get("__name__", "").startswith("psycopg") else None
        else:
            return
        if effect and not any(is_harmless(each) for each in _callers(frame) if each not in outer):
            stopped.append(OutsideEffect(effect))
            # Python removes a hook that raises, but the code may catch the error and go on.
            sys.settrace(watch_again)
            raise stopped[0]

    def watch_again(*event: object) -> None:
        sys.settrace(tracer)
        sys.setprofile(watch)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(earlier if callable(earlier) else None)
        if stopped:  # The code may have caught it, or wrapped it in another error.
            sys.settrace(tracer)
            raise stopped[0]


def _built_in_effect(function: Any) -> str | None:
    owner = function.__self__
    if owner is sys.stdout or owner is sys.stderr or type(owner).__name__ in _IN_MEMORY:
        return None
    modules = [function.__module__, *(kind.__module__ for kind in type(owner).__mro__)]
    return f"{function.__qualname__}()" if any(function.__name__ in _BUILT_IN.get(m, ()) for m in modules) else None


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
