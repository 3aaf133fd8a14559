"""Plain iterables and functions in the shape of readers and writers."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from batch_celery.errors import InputError
from batch_celery.model.items import Reader, Writer
from batch_celery.runtime.context import StepContext


class IterableReader(Reader[Any]):
    def __init__(self, items: Iterable[Any], *, counts: bool) -> None:
        self.items, self.counts = items, counts

    def open(self, ctx: StepContext, checkpoint: int | None) -> None:
        self.iterator = iter(self.items)
        self.position = (checkpoint or 0) if self.counts else 0
        if (found := sum(1 for _ in islice(self.iterator, self.position))) < self.position:
            raise InputError(
                f"Step {ctx.step_name!r} had committed {self.position:,} items, but its reader now gives only "
                f"{found:,}. With resume='count' it must give the same items every time; if it gives only what is "
                "left, use resume='start'."
            )

    def read_into(self, items: list[Any], limit: int) -> None:
        before = len(items)
        items.extend(islice(self.iterator, limit))
        self.position += len(items) - before

    def checkpoint(self) -> int:
        return self.position

    def progress(self) -> float | None:
        return self.position / len(self.items) if isinstance(self.items, Sequence) and self.items else None

    def close(self) -> None:
        if close := getattr(getattr(self, "iterator", None), "close", None):
            close()


class FunctionWriter(Writer[Any]):
    def __init__(self, function: Callable[[Any, StepContext], object]) -> None:
        self.function = function

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        self.ctx = ctx

    def write(self, items: Sequence[Any]) -> None:
        # A copy, so that a function that sorts or empties its list changes no count and no later attempt.
        self.function(items.copy() if isinstance(items, list) else items, self.ctx)
