"""Threads that make a driver's blocking calls, so that the caller stays free to watch over them.

A thread that is inside a C call runs no signal handler, and lets no other greenlet run. So these are threads of the
operating system, even under gevent or eventlet.
"""

import _thread
import contextvars
import os
import socket
import sys
import time
from _queue import Empty, SimpleQueue  # gevent and eventlet replace those of `queue`.
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_TICK = 0.1
_LONGEST_WAIT_FOR_ABORT = 3.0
_idle: list["CallThread"] = []
os.register_at_fork(after_in_child=_idle.clear)


def call_in_thread(
    call: Callable[[], T],
    watch: Callable[["CallThread"], None] = lambda thread: None,
    abort: Callable[[], None] | None = None,
    clean_up: Callable[[], None] = lambda: None,
) -> T:
    """Wait for `call`, and call `watch` ten times a second meanwhile.

    An exception ends the wait, whether it is from `watch` or from a signal handler. `abort` must then make the call
    return. `clean_up` runs once it has returned.
    """
    if (thread := _take_thread()) is None:
        return call()
    context, results, errors = contextvars.copy_context(), list[T](), list[BaseException]()

    def work() -> None:
        try:
            results.append(context.run(call))
        except BaseException as error:
            errors.append(error)

    try:
        thread.calls.put(work)
        while not thread.done.wait(_TICK):
            watch(thread)
    except BaseException:
        if abort is not None:
            abort()
        thread.end_with(clean_up, _LONGEST_WAIT_FOR_ABORT if abort else 0)
        raise
    _idle.append(thread)
    if errors:
        raise errors.pop()
    return results[0]


class CallThread:
    def __init__(self) -> None:
        green_start = _start_under_greenlets()
        self.calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.done = _GreenSignal() if green_start else _Signal()
        self._has_ended = False
        self._id = (green_start or _thread.start_new_thread)(self._serve, ())

    def cpu_time(self) -> float | None:
        """It stands still while the thread waits for the network. None if the system does not tell."""
        with suppress(AttributeError, OSError):
            return time.clock_gettime(time.pthread_getcpuclockid(self._id))
        return None

    def end_with(self, last_call: Callable[[], None], wait: float) -> None:
        def end() -> None:
            with suppress(Exception):
                last_call()
            self._has_ended = True

        self.calls.put(end)
        self.calls.put(None)
        deadline = time.monotonic() + wait
        while not self._has_ended and time.monotonic() < deadline:
            self.done.wait(_TICK)

    def _serve(self) -> None:
        while call := self.calls.get():
            call()
            del call  # It would keep its connection alive.
            self.done.send()


class _Signal:
    """Tells the caller that its call has returned."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[bool] = SimpleQueue()

    def send(self) -> None:
        self._queue.put(True)

    def wait(self, seconds: float) -> bool:
        try:
            return self._queue.get(timeout=seconds)
        except Empty:
            return False


class _GreenSignal:
    """The same through a socket, for which a greenlet can wait while others run."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()

    def send(self) -> None:
        os.write(self._writer.fileno(), b".")

    def wait(self, seconds: float) -> bool:
        self._reader.settimeout(seconds)
        try:
            return bool(self._reader.recv(1))
        except TimeoutError:
            return False


def _take_thread() -> CallThread | None:
    """None if the interpreter is shutting down, and other threads no longer start or run."""
    if sys.is_finalizing():
        return None
    with suppress(IndexError):
        return _idle.pop()
    try:
        return CallThread()
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return None


def _start_under_greenlets() -> Any:
    """The original `start_new_thread`, if gevent or eventlet has replaced it."""
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("threading"):
        return gevent.get_original("_thread", "start_new_thread")
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.is_monkey_patched("thread"):
        return eventlet.original("_thread").start_new_thread
    return None
