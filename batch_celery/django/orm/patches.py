"""Changes to the whole process, which are in place only while a step needs them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from batch_celery.model.raising import contextmanager


class Patches:
    """Steps in several threads share them. The first one applies them, and the last one removes them."""

    def __init__(self, make: Callable[[], list[AbstractContextManager[None]]]) -> None:
        self._make = make
        self._lock, self._users, self._applied = threading.Lock(), 0, ExitStack()

    def acquire(self) -> None:
        with self._lock:
            for patch in () if self._users else self._make():
                self._applied.enter_context(patch)
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._applied.close()


@contextmanager
def wrapped(owner: type, name: str, wrap: Callable[[Any], object]) -> Iterator[None]:
    """The wrapper must do nothing outside a step. It stays if another library has wrapped it meanwhile."""
    owner = next(each for each in owner.__mro__ if name in vars(each))  # gevent replaces Thread by a subclass.
    original = vars(owner)[name]
    setattr(owner, name, wrapper := wrap(original))
    yield
    if vars(owner)[name] is wrapper:
        setattr(owner, name, original)


@contextmanager
def connected(signal: Any, receiver: Callable[..., None]) -> Iterator[None]:
    signal.connect(receiver, weak=False)
    yield
    signal.disconnect(receiver)
