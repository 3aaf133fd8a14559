"""Keeps Python's garbage collector from running while a block is parsed."""

import gc
from collections.abc import Iterator

from batch_celery.model.raising import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Parsing makes thousands of objects and no cycles. Each collection would go through them all for nothing.

    Use it only around a few milliseconds of work, since the collector belongs to the whole process.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
