"""What the built-in readers share, whatever their source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Reader
from batch_celery.model.params import Params
from batch_celery.model.partition_names import numbered_partitions as numbered_partitions
from batch_celery.model.partition_names import share_names as share_names

T = TypeVar("T")
Plan: TypeAlias = dict[str, dict[str, Any]]
Partitioner: TypeAlias = "Callable[[StepContext, int], Mapping[str, Mapping[str, Any]]]"


class BulkReader(Reader[T]):
    """A reader that implements only `read_into`. It gets `read` from this class."""

    def read(self) -> T | None:
        items: list[T] = []
        self.read_into(items, 1)
        return items[0] if items else None


class PartitionContext:
    """Is given as `ctx` to the function that makes the query. It notes whether that function reads the partition."""

    def __init__(self, ctx: StepContext, partition: Params, name: str | None) -> None:
        self._ctx = ctx
        self._replaced = {"partition": partition, "partition_name": name}
        self.partition_was_read = False

    def __getattr__(self, name: str) -> object:
        self.partition_was_read |= name in self._replaced
        return self._replaced[name] if name in self._replaced else getattr(self._ctx, name)


def find_delivered(runs: Iterable[tuple[T, int, int]], index: int) -> tuple[T, int]:
    """The page that holds the delivered item `index`, and the item's index in that page.

    Each of `runs` is a page, the index of the first item delivered from it, and the number of items.
    """
    for page, first, count in runs:
        if index < count:
            return page, first + index
        index -= count
    raise IndexError(index)


class _Range(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


def share_read(spans: Sequence[_Range], index: int, position: float) -> float:
    """The share of all `spans` that has been read, from 0 to 1, at `position` in the span at `index`."""
    sizes = [span.end - span.start for span in spans]
    done = sum(sizes[:index]) + position - spans[index].start
    return min(1.0, done / sum(sizes)) if sum(sizes) else 1.0
