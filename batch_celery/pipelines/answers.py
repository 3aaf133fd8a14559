"""Keeping the user's code out of a pipeline's transactions, where a slow function would hold up launches.

Conditions, parameter functions and validators are called beforehand, and the transaction only looks up their results.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from batch_celery.pipelines.world import Fault

T = TypeVar("T")


class Unanswered(Exception):
    """The transaction needs a result that is not there. Roll back, call `answer`, and try again."""

    def __init__(self, answer: Callable[[], None]) -> None:
        self.answer = answer


class Answers:
    """The results of the user's code, for one turn. A key holds everything that the result may depend on."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._locked = False

    def get(self, key: Hashable, function: Callable[[], T]) -> T:
        """What `function` returns, or the Fault that it raises."""

        def answer() -> None:
            try:
                self._known[key] = function()
            except Fault as fault:
                self._known[key] = fault

        if key not in self._known:
            if self._locked:
                raise Unanswered(answer)
            answer()
        if isinstance(found := self._known[key], Fault):
            raise found
        return cast(T, found)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._locked = True
        try:
            yield
        finally:
            self._locked = False
