"""Which member the name in a dependency means. The checks at definition and the rules of a run both use this."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, TypeVar


class Placed(Protocol):
    """A member with its place in the pipeline's tree."""

    id: int
    name: str
    definition: str
    ancestor_ids: list[int]
    replaced: bool


M = TypeVar("M", bound=Placed)


def by_name(members: Iterable[M]) -> dict[str, list[M]]:
    """Each member under its own name and under that of the job or pipeline that it runs.

    A dependency may use either.
    """
    found: dict[str, list[M]] = {}
    for member in members:
        for name in dict.fromkeys((member.name, member.definition)):
            found.setdefault(name, []).append(member)
    return found


def nearest(dependent: M, candidates: Iterable[M]) -> list[M]:
    """The candidates in the smallest subtree that holds `dependent` and any candidate.

    All the candidates in that subtree are equally near, however deep they are.
    """
    others = [each for each in candidates if each is not dependent and dependent.id not in each.ancestor_ids]
    others = [each for each in others if not each.replaced]
    for ancestor in reversed(dependent.ancestor_ids):
        itself = [each for each in others if each.id == ancestor]
        if found := itself or [each for each in others if ancestor in each.ancestor_ids]:
            return found
    return []
