"""Applies the app's time limit to one chunk at a time, for a step whose task runs with no time limit."""

import os
import threading
from collections.abc import Iterator

from batch_celery.dispatch.internals import billiard_process
from batch_celery.model.raising import contextmanager


@contextmanager
def limited_to(seconds: float | None) -> Iterator[None]:
    """Interrupt this process as a soft time limit does. Only a prefork pool has time limits."""
    if seconds is None or (signal := billiard_process.soft_time_limit_signal()) is None:
        yield
        return
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
