"""A cached property that is safe across a fork."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """Python 3.11's own holds one lock for all instances while it computes.

    A pool process that is forked meanwhile inherits that lock from a thread that it does not have, and waits for ever.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        # Threads that race all get the first value.
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
