"""A background thread that keeps running after any error."""

import logging
import threading
import time
from collections.abc import Callable

from batch_celery.db import forking
from batch_celery.db.faults import Busy
from batch_celery.errors import BatchError
from batch_celery.model.results import describe

log = logging.getLogger("batch_celery")

_JOIN_TIMEOUT = 10.0


class BackgroundLoop:
    """Calls `work` repeatedly. `work` returns how many seconds to wait before the next call. `wake` ends the wait."""

    def __init__(self, name: str, work: Callable[[], float], wait_after_error: float) -> None:
        self.name, self.work, self.wait_after_error = name, work, wait_after_error
        self._woken = threading.Event()
        self._stopped = False
        self.worked_at = time.monotonic()
        """When `work` last returned, or gave up because another process held a lock."""
        self._last_error: str | None = None
        self._thread = threading.Thread(target=self._loop, name=f"batch-{name}", daemon=True)

    def start(self, first_rest: float = 0.0) -> None:
        self._rest, self.worked_at = first_rest, time.monotonic()
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, interrupt: Callable[[], None] = lambda: None) -> None:
        """End the thread. If `work` does its own waiting, pass an `interrupt` that ends that wait."""
        self._stopped = True
        self.wake()
        interrupt()
        if self._thread.is_alive():
            self._thread.join(_JOIN_TIMEOUT)

    def once(self) -> float:
        """Call `work` in this thread, and return how long to wait before the next call."""
        try:
            rest = self.work()
        except Busy:
            self.worked_at = time.monotonic()
            return 0.0
        except Exception as error:
            # An outage is logged when it starts and when it ends.
            if describe(error) != self._last_error:
                trace = not isinstance(error, BatchError)
                log.error("The batch %s failed and will keep trying. %s", self.name, describe(error), exc_info=trace)
            self._last_error = describe(error)
            return self.wait_after_error
        if self._last_error is not None:
            log.warning("The batch %s works again.", self.name)
        self._last_error, self.worked_at = None, time.monotonic()
        return rest

    def _loop(self) -> None:
        while True:
            self._woken.wait(self._rest)
            self._woken.clear()
            if self._stopped:
                return
            with forking.background_work.taken():
                self._rest = self.once()
