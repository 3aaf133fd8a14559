"""Giving work to the worker's event loop from another thread."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from kombu.asynchronous import Hub


class _Waker:
    """Cuts the loop's wait short. Before Kombu 5.7 nothing else does, so a callback would wait for up to a second."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def attach(self, loop: Hub) -> None:
        def listen() -> None:
            if self._reader.fileno() not in loop.readers:
                loop.add_reader(self._reader.fileno(), self._drain)

        # The loop forgets its readers whenever it loses the broker, so check before each wait.
        loop.call_soon(lambda: loop.on_tick.add(listen))

    def wake(self) -> None:
        with suppress(BlockingIOError):
            self._writer.send(b".")

    def _drain(self) -> None:
        with suppress(BlockingIOError):
            self._reader.recv(4096)


_wakers: WeakKeyDictionary[Hub, _Waker] = WeakKeyDictionary()
_lock = threading.Lock()


def call_soon(loop: Hub, callback: Callable[[], None]) -> None:
    """Have the loop call `callback` without delay. Any thread may call this."""
    with _lock:
        if (waker := _wakers.get(loop)) is None:
            waker = _wakers[loop] = _Waker()
            waker.attach(loop)
    loop.call_soon(callback)
    waker.wake()
