"""The app's time limit, applied to each chunk of a step that cannot yield before it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from batch_celery.dispatch import internals


@contextmanager
def limited_to(seconds: float | None) -> Iterator[None]:
    """Interrupt this process as a soft time limit does. Only a prefork pool has time limits."""
    if seconds is None or (signal := internals.soft_time_limit_signal()) is None:
        yield
        return
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
