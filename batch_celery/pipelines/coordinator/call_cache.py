"""Keeping the user's code out of a pipeline's transactions, where a slow function would hold up launches.

Conditions, parameter functions and validators are called beforehand, and the transaction only looks up their results.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

from batch_celery.model.raising import contextmanager
from batch_celery.pipelines.rules.environment import MemberError

T = TypeVar("T")


class CallNotCached(Exception):
    """The transaction needs a result that is not cached. Roll back, run `call`, and try again."""

    def __init__(self, call: Callable[[], None]) -> None:
        self.call = call


class CallCache:
    """The results of the user's code, for one evaluation. A key holds everything that its result may depend on."""

    def __init__(self) -> None:
        self._results: dict[Hashable, object] = {}
        self._locked = False

    def get(self, key: Hashable, function: Callable[[], T]) -> T:
        """Return the cached result of `function`, or raise its cached MemberError."""

        def call() -> None:
            try:
                self._results[key] = function()
            except MemberError as error:
                self._results[key] = error

        if key not in self._results:
            if self._locked:
                raise CallNotCached(call)
            call()
        if isinstance(found := self._results[key], MemberError):
            raise found
        return cast(T, found)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """While the pipeline is locked, a result that is not cached raises CallNotCached."""
        self._locked = True
        try:
            yield
        finally:
            self._locked = False
