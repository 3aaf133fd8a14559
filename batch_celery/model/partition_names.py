"""The names of the partitions that the library plans itself."""

from collections.abc import Mapping, Sequence
from typing import Any


def numbered_partitions(partitions: Sequence[Mapping[str, Any]], prefix: str = "") -> dict[str, dict[str, Any]]:
    """Give numbered names to the partitions of one input.

    The first also gets their count, as "first_of". File writers need it to remove the files of an earlier run that had
    more partitions.
    """
    plan = {name: dict(each) for name, each in zip(share_names(len(partitions), prefix), partitions, strict=True)}
    next(iter(plan.values()))["first_of"] = len(plan)
    return plan


def share_names(count: int, prefix: str) -> list[str]:
    return [f"{prefix}{number:0{len(str(count))}}" for number in range(1, count + 1)]
