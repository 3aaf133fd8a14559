"""Code that runs beside the step's transaction: the calls of a `ForEach` that are made in other threads."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar

from batch_celery.errors import StepError
from batch_celery.runtime.transaction.step_transaction import StepTransaction

beside: ContextVar[StepTransaction | None] = ContextVar("batch_beside", default=None)
"""In such a call, the transaction of its step."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.closers: set[Callable[[], object]] = set()


_thread = _Thread()


def close_with_thread(close: Callable[[], object]) -> None:
    """Have a connection that a call has opened closed when its thread ends."""
    _thread.closers.add(close)


def end_thread() -> None:
    while _thread.closers:
        with suppress(Exception):
            _thread.closers.pop()()


def refusal(step: str, action: str, remedy: str) -> StepError:
    return StepError(
        f"The function of step {step!r} {action}. Its calls run side by side, outside the step's transaction. "
        f"{remedy} Or give the step concurrency=1."
    )
