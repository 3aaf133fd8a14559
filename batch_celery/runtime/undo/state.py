"""Undoes a savepoint scope's changes to `ctx.state` and `ctx.job_state`, at a cost that does not grow with their size.

A small dict or list is copied for each scope. A large one is swapped for a subclass that records its own changes.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from batch_celery.runtime.undo.snapshots import Journaled, Snapshot

_LARGE = 32


def snapshot_of(holder: dict[str, Any], key: str) -> Callable[[], None]:
    """Take a snapshot of `holder[key]`, and return the function that restores it."""
    snapshot = Snapshot()
    _journal_large(holder, key)
    snapshot.add(holder[key])
    return snapshot.restore


def _journal_large(holder: Any, key: Any) -> None:
    base: Any = dict if isinstance(holder, dict) else list
    kind = type(base.__getitem__(holder, key))
    if kind not in (dict, list):
        return
    # If user code holds a reference to the container, it is not swapped. Changes through that reference would be lost.
    is_shared = _references(holder, key) > _references({0: []}, 0)
    value = base.__getitem__(holder, key)
    if len(value) <= _LARGE:
        for inner in list(value) if kind is dict else range(len(value)):
            _journal_large(value, inner)
    elif not is_shared:
        base.__setitem__(holder, key, (_Dict if kind is dict else _List)(value))


def _references(holder: Any, key: Any) -> int:
    base: Any = dict if isinstance(holder, dict) else list
    return sys.getrefcount(base.__getitem__(holder, key))


class _Large(Journaled):
    base: Any

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.base, (self.base.copy(self),)

    def _undo(self, name: str, *arguments: Any) -> None:
        if snapshot := self.snapshot():
            snapshot.steps.append(partial(getattr(self.base, name), self, *arguments))

    def _hand_out(self, key: Any) -> Any:
        """Return a value after adding it to the snapshot, because the caller may change it in place."""
        if snapshot := self.snapshot():
            _journal_large(self, key)
            snapshot.add(self.base.__getitem__(self, key))
        return self.base.__getitem__(self, key)

    def _note_all(self) -> None:
        if snapshot := self.snapshot():
            saved = self.base.copy(self)
            self._undo("update" if self.base is dict else "extend", saved)
            self._undo("clear")
            snapshot.add(saved.copy())


def _noting_all(base: type, *names: str) -> Callable[[type], type]:
    """Make these methods add every entry to the snapshot first. Most of them visit every entry anyway."""

    def noting(name: str) -> Callable[..., Any]:
        def method(self: _Large, *arguments: Any, **options: Any) -> Any:
            self._note_all()
            return getattr(base, name)(self, *arguments, **options)

        return method

    def decorate(kind: type) -> type:
        for name in names:
            setattr(kind, name, noting(name))
        return kind

    return decorate


@_noting_all(dict, "values", "items", "copy", "clear", "popitem", "__or__", "__ror__", "__ior__")
class _Dict(_Large, dict[Any, Any]):
    base = dict

    def __getitem__(self, key: Any) -> Any:
        return self._hand_out(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if key in self:
            self._undo("__setitem__", key, dict.__getitem__(self, key))
        else:
            self._undo("pop", key, None)
        dict.__setitem__(self, key, value)

    def __delitem__(self, key: Any) -> None:
        self._undo("__setitem__", key, self[key])
        dict.__delitem__(self, key)

    def __iter__(self) -> Any:
        # Without this, dict(state) and {**state} would read the values without calling `__getitem__`.
        return dict.__iter__(self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key in self:
            self._undo("__setitem__", key, self[key])
        return dict.pop(self, key, *default)

    def update(self, *given: Any, **named: Any) -> None:
        for key, value in dict(*given, **named).items():
            self[key] = value


@_noting_all(list, "__iter__", "__reversed__", "__add__", "__mul__", "__imul__", "__delitem__")
@_noting_all(list, "copy", "clear", "insert", "remove", "sort", "reverse")
class _List(_Large, list[Any]):
    base = list

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._hand_out(each) for each in range(len(self))[index]]
        return self._hand_out(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            self._note_all()
        else:
            self._undo("__setitem__", index, list.__getitem__(self, index))
        list.__setitem__(self, index, value)

    def __iadd__(self, values: Any) -> "_List":  # type: ignore[misc]
        self.extend(values)
        return self

    def append(self, value: Any) -> None:
        self.extend((value,))

    def extend(self, values: Any) -> None:
        self._undo("__delitem__", slice(len(self), None))
        list.extend(self, values)

    def pop(self, index: Any = -1) -> Any:
        self._undo("insert", range(len(self))[index], self[index])
        return list.pop(self, index)
