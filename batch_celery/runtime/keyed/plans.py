"""Plans partitions that each hold all items of their keys.

A database splits its rows into ranges of the key. With any other input, every partition reads all items, and keeps
those whose key has its number.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from batch_celery.errors import DefinitionError, InputError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BatchReader, Reader
from batch_celery.model.keys import ItemKey, Querying
from batch_celery.model.partition_names import numbered_partitions

MARK = "by_key"
"""The key of a partition's values under which a plan of this kind describes the partition."""


class Grouping:
    """A reader that gives the groups of another reader."""

    reader: Reader[Any]
    key: ItemKey


def plan(
    source: Reader[Any] | Iterable[Any], key: ItemKey | None, ctx: StepContext, parts: int
) -> Mapping[str, Mapping[str, Any]]:
    """`key` is None to go by the key of a `Grouped`."""
    if isinstance(source, BatchReader):
        raise DefinitionError(
            f"Step {ctx.step_name!r} reads whole batches, which by= cannot take apart. Use a reader of single items, "
            "such as CsvReader, or leave by= out."
        )
    reader: object = source
    fields = shown = [] if key is None else key.fields
    if isinstance(source, Grouping):
        reader, fields = source.reader, source.key.fields if key is None else fields
        shown = fields if set(fields) <= set(source.key.fields) else []
    # All rows of a key have the same first field, so its ranges cut no key.
    if shown and isinstance(reader, Querying) and (ranges := reader.ranges_of(ctx, shown[0], parts)) is not None:
        return {name: {**values, MARK: {"range_of": shown[0]}} for name, values in ranges.items()}
    common = {"of": parts, "fields": fields, "disjoint": shown, "start": _start(source, ctx)}
    return numbered_partitions([{MARK: common | {"number": number}} for number in range(parts)], "part")


def share_of(partition: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """What `plan` has stored for a partition that goes by the numbers of keys. None for any other."""
    stored: Mapping[str, Any] = partition.get(MARK, {})
    return stored if "number" in stored else None


def is_range_of(partition: Mapping[str, Any], key: ItemKey) -> bool:
    """Whether `plan` made this partition as a range of one of the key's fields."""
    return partition.get(MARK, {}).get("range_of") in key.fields


def check_partition(key: ItemKey, ctx: StepContext) -> None:
    """A restart keeps its partitions, which may be from before the step had this key."""
    if ctx.partition_name is not None and share_of(ctx.partition) is None and not is_range_of(ctx.partition, key):
        raise InputError(
            f"Step {ctx.step_name!r} began with partitions that do not go by its present by=. Restore the step and "
            "restart. Or undo what the job has written, and launch with --new, which repeats the whole job."
        )


def _start(source: Reader[Any] | Iterable[Any], ctx: StepContext) -> object:
    """The checkpoint before the first item. With it, all partitions read the same version of the input."""
    if not isinstance(source, Reader):
        return None
    with closing(copy.copy(source)) as reader:
        reader.open(ctx, None)
        return reader.checkpoint()
