"""A socket that belongs to a C library."""

import _socket  # gevent and eventlet replace the class in `socket`.
import os
import socket
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress

from batch_celery.model.raising import contextmanager

# For each system: the socket option with TCP's statistics, and where in them the bytes sent and received are.
_TCP_COUNTERS = {"linux": ("TCP_INFO", "120xQQ"), "darwin": ("TCP_CONNECTION_INFO", "64xQ16xQ")}


class BorrowedSocket:
    """It has a descriptor of its own. The library may close its one at any time, and that number is then reused."""

    def __init__(self, descriptor: int) -> None:
        self._theirs, self._ours = descriptor, os.dup(descriptor)
        self.close = weakref.finalize(self, os.close, self._ours)
        self.close.atexit = False

    def traffic(self) -> tuple[int, ...] | None:
        """Numbers that change whenever data is sent or received. None if it is a Unix socket, for instance."""
        with suppress(KeyError, OSError, struct.error), self._as_socket() as borrowed:
            option, layout = _TCP_COUNTERS[sys.platform]
            counters = struct.unpack_from(layout, borrowed.getsockopt(socket.IPPROTO_TCP, getattr(socket, option), 256))
            return counters if any(counters) else None
        return None

    def shut_down(self) -> None:
        """End any wait of the library's, as if the server had closed the connection."""
        with suppress(OSError), self._as_socket() as borrowed:
            borrowed.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child: keep the library from saying goodbye to the server on the parent's connection."""
        with suppress(OSError):
            if self.close.alive and os.path.sameopenfile(self._theirs, self._ours):
                nothing = os.open(os.devnull, os.O_RDWR)
                os.dup2(nothing, self._theirs, inheritable=False)
                os.close(nothing)
        self.close()

    @contextmanager
    def _as_socket(self) -> Iterator[_socket.socket]:
        if not self.close.alive:
            raise OSError("the socket is closed")
        is_blocking = os.get_blocking(self._ours)
        borrowed = _socket.socket(fileno=self._ours)
        try:
            os.set_blocking(self._ours, is_blocking)  # Python changes this if it has a default time-out.
            yield borrowed
        finally:
            borrowed.detach()
