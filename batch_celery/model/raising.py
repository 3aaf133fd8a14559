"""Passes on an exception of the user's without assigning to it.

A frozen dataclass refuses every assignment, even to `__traceback__` or `__notes__`. Its `FrozenInstanceError` would
take the exception's place, so that Skip and Retry miss it.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from functools import wraps
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def add_note(error: BaseException, note: str) -> None:
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def contextmanager(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T, None]]:
    """Like that of `contextlib`, which assigns to the `__traceback__` of each exception that leaves the block."""

    @wraps(function)
    def make(*arguments: P.args, **options: P.kwargs) -> AbstractContextManager[T, None]:
        return _Block(function(*arguments, **options))

    return make


class _Block(AbstractContextManager[Any, None]):
    def __init__(self, generator: Any) -> None:
        self._generator: Generator[object, None, None] = generator

    def __enter__(self) -> Any:
        try:
            return next(self._generator)
        except StopIteration:
            raise RuntimeError(f"{self._generator!r} did not yield.") from None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> Any:
        try:
            next(self._generator) if error is None else self._generator.throw(error)
        except StopIteration as end:
            return error is not None and end is not error
        except BaseException as raised:
            # Python wraps a StopIteration that leaves a generator.
            is_wrapped = isinstance(error, StopIteration) and type(raised) is RuntimeError and raised.__cause__ is error
            if error is None or not (raised is error or is_wrapped):
                raise
            error.with_traceback(traceback)
            return False
        raise RuntimeError(f"{self._generator!r} yielded twice.")
