"""Bounded waits for the drivers that wait in C: psycopg2 and mysqlclient.

Another thread makes the call. The caller watches for silence as with any driver, and gives up by shutting the socket
down. It also stays open to a soft time limit, and lets other greenlets run.
"""

from collections.abc import Callable
from typing import TypeVar

from batch_celery.db import forking
from batch_celery.db.drivers.borrowed_socket import BorrowedSocket
from batch_celery.db.drivers.call_threads import CallThread, call_in_thread
from batch_celery.db.drivers.remote import RemoteDriver

T = TypeVar("T")


class BlockingDriver(RemoteDriver):
    """A subclass makes every call that may wait for the server through `blocking`."""

    in_callback = False
    """The driver is calling the user's code, as COPY does for its file. That is no silence, however long it takes."""
    _socket: BorrowedSocket | None = None
    _is_given_up = False

    @classmethod
    def lost(cls, reason: str) -> Exception:
        """An error that SQLAlchemy takes for a lost connection."""
        raise NotImplementedError

    def close_library(self) -> None:
        """The driver's own `close`. It may be called twice."""
        raise NotImplementedError

    def watch_socket(self, descriptor: int) -> None:
        """Call this once the connection is open."""
        self._socket = BorrowedSocket(descriptor)
        forking.disown_in_children(self)

    def disown(self) -> None:
        self._is_given_up = True
        if self._socket is not None:
            self._socket.disown()

    def close_unless_given_up(self) -> None:
        """One that was given up is closed by the thread of its last call, which may still be using it."""
        if not self._is_given_up:
            self._close_both()

    def blocking(self, call: Callable[[], T]) -> T:
        if self._is_given_up:
            raise self.lost("the connection was given up")
        if (socket := self._socket) is None:  # It is still being opened, which has a time-out of its own.
            return call()
        silence, last_activity = None, None

        def watch(thread: CallThread) -> None:
            nonlocal silence, last_activity
            activity = socket.traffic() or thread.cpu_time()
            if silence is None or activity != last_activity or self.in_callback:
                silence, last_activity = self.new_silence(), activity
            if reason := silence.reason_to_give_up():
                self.report_loss(reason)
                raise self.lost(reason)

        def abort() -> None:
            self._is_given_up = True
            socket.shut_down()

        return call_in_thread(call, watch, abort, self._close_both)

    def _close_both(self) -> None:
        self.close_library()
        if self._socket is not None:
            self._socket.close()
