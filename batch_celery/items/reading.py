"""What the built-in readers share, whatever their source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Reader

T = TypeVar("T")
Plan: TypeAlias = dict[str, dict[str, Any]]
Partitioner: TypeAlias = "Callable[[StepContext, int], Mapping[str, Mapping[str, Any]]]"


class BulkReader(Reader[T]):
    """A reader that implements `read_into`, and has `read` from it."""

    def read(self) -> T | None:
        items: list[T] = []
        self.read_into(items, 1)
        return items[0] if items else None


def find_delivered(runs: Iterable[tuple[T, int, int]], index: int) -> tuple[T, int]:
    """The page that holds a delivered item, and its place there. A run is a page, a first place and a count."""
    for page, first, count in runs:
        if index < count:
            return page, first + index
        index -= count
    raise IndexError(index)


def share_read(spans: Sequence[Any], index: int, position: float) -> float:
    """The progress through spans that have a `start` and an `end`, at `position` in the one at `index`."""
    sizes = [span.end - span.start for span in spans]
    done: float = sum(sizes[:index]) + position - spans[index].start
    return min(1.0, done / sum(sizes)) if sum(sizes) else 1.0


def numbered(partitions: Sequence[Mapping[str, Any]], prefix: str = "") -> Plan:
    """Name the shares of one input. Their number varies between runs, so the first tells file writers of it."""
    plan = {name: dict(each) for name, each in zip(share_names(len(partitions), prefix), partitions, strict=True)}
    next(iter(plan.values()))["first_of"] = len(plan)
    return plan


def share_names(count: int, prefix: str) -> list[str]:
    return [f"{prefix}{number:0{len(str(count))}}" for number in range(1, count + 1)]
