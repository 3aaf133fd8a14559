"""A background thread's wait, which another thread or a database notification can cut short."""

import os
import select
from contextlib import suppress
from typing import NamedTuple

from batch_celery.db import forking
from batch_celery.db.listening import ListeningSession


class WaitResult(NamedTuple):
    """Both are false if the time ran out."""

    woken: bool
    notified: bool


class WakeupPipe:
    """A pipe can be polled together with a database session, which a `threading.Event` cannot."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)

    def __del__(self) -> None:
        for descriptor in (self._reader, self._writer):
            with suppress(OSError):
                os.close(descriptor)

    def wake(self) -> None:
        """End the current wait, or else the next one. This takes no lock, so a signal handler may call it."""
        with suppress(BlockingIOError):
            os.write(self._writer, b".")

    def wait(self, seconds: float | None, session: ListeningSession | None) -> WaitResult:
        """Wait for `wake`, or for anything to arrive on `session`. Call this from the work of a `BackgroundLoop`."""
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        if session is not None:
            poll.register(session, select.POLLIN)
        with forking.background_work.lifted():
            ready = {descriptor for descriptor, _ in poll.poll(None if seconds is None else seconds * 1000)}
        result = WaitResult(woken=self._reader in ready, notified=bool(ready - {self._reader}))
        if result.woken:
            os.read(self._reader, 4096)
        if result.notified and session is not None:
            session.drain()
        return result
