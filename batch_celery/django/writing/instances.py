"""Finds the model instances that a write must save: those in its items, and the changed ones that they lead to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from django.db.models import Model

from batch_celery.django.writing.as_read import note_unknown


def instances_in(item: object) -> list[Any]:
    """An item that is an instance, or the instances in its lists, tuples and dicts."""
    if isinstance(item, Model):
        return [item]
    if isinstance(item, list | tuple | dict):
        parts = item.values() if isinstance(item, Mapping) else item
        return [each for part in parts if isinstance(part, Model | list | tuple | dict) for each in instances_in(part)]
    return []


def related(instance: Any) -> Iterator[Any]:
    """The instances that this one has already loaded. The dicts are copied, since other calls may be adding to them."""
    yield from (each for each in instance._state.fields_cache.copy().values() if isinstance(each, Model))
    for rows in getattr(instance, "_prefetched_objects_cache", {}).copy().values():
        yield from (each for each in rows._result_cache or () if isinstance(each, Model))
    for value in vars(instance).copy().values():  # Prefetch(to_attr=...)
        if type(value) is list and value and isinstance(value[0], Model):
            yield from (each for each in value if isinstance(each, Model))
        elif isinstance(value, Model):
            yield value


def reachable(roots: Iterable[Any], seen: dict[int, Any] | None = None) -> tuple[list[Any], list[Any]]:
    """The roots and all that they lead to: first those that are not in `seen`, then those at which the walk stopped."""
    seen = {} if seen is None else seen
    found: dict[int, Any] = {}
    met, pending = [], list(roots)
    for each in pending:
        if id(each) in seen:
            met.append(each)
        elif id(each) not in found:
            found[id(each)] = each
            pending += related(each)
    seen |= found
    return list(found.values()), met


def name_of(instance: Any) -> str:
    return f"{type(instance).__name__} {instance.pk}"


class Sources:
    """Knows which item each of the processor's results was made from."""

    def __init__(self) -> None:
        self._sources: dict[int, list[object]] = {}
        self._results: list[object] = []
        self._seen: dict[int, Any] = {}

    def watching(self, processor: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def process(item: object) -> object:
            given = instances_in(item)
            for instance in reachable(given, self._seen)[0]:
                note_unknown(instance)
            result = processor(item)
            if result is not item and result is not None and given:
                self._sources.setdefault(id(result), []).extend(given)
                self._results.append(result)  # Keeps its id from passing to another object.
            return result

        return process

    def of(self, result: object) -> Sequence[Any]:
        return self._sources.get(id(result), ())

    def end_chunk(self) -> None:
        self._sources.clear()
        self._results.clear()
        self._seen.clear()
