"""Puts objects back as they were, so that a retry of code that changes them in place does not change them twice.

The objects are restored in place. If copies replaced them, other references would still lead to the changed objects.
"""

import copy
import gc
import io
import logging
import pickle
import socket
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, Generic, NoReturn
from uuid import UUID

from batch_celery.errors import StepError
from batch_celery.model.json_strings import JsonString
from batch_celery.runtime.undo.mapped import is_in_step_session, note_mapped
from batch_celery.runtime.undo.shared_tables import LARGE, Members, SharedTables

IMMUTABLE = frozenset(
    {NoneType, bool, int, float, str, JsonString, bytes, Decimal, date, datetime, time, timedelta, UUID}
)
_LEFT_ALONE = (*IMMUTABLE, Enum, PurePath, tzinfo, type, FunctionType, MethodType, ModuleType, logging.Logger)
_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
_SIZED = (*_CONTAINERS, tuple, frozenset)
_LIVE_MODULES = ("queue", "threading", "asyncio", "concurrent", "multiprocessing", "urllib3")
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_DJANGO_DATA = ("Model", "ModelState", "QuerySet")
_ORM_STATE = "_sa_instance_state"


class Snapshot:
    """The present state of some objects, and of all that they hold."""

    __slots__ = ("__weakref__", "_checks", "_seen", "_tables", "steps")

    def __init__(self, values: Sequence[Any] = (), tables: SharedTables | None = None) -> None:
        self._tables = tables
        self._checks: tuple[Callable[[], None], ...] = ()
        self.steps: list[Callable[[], object]] = []
        """What `restore` calls, last first."""
        self._seen: dict[int, object] = {}
        self.add_items(values)

    def add_items(self, items: Sequence[Any]) -> None:
        if len(items) > 1 and are_flat_dicts(items):
            self.steps.append(partial(_refill_dicts, list(items), list(map(dict.copy, items))))
            return
        for item in items:
            self.add(item, is_item=True)

    def add(self, value: object, *, is_item: bool = False) -> None:
        if type(value) is dict and IMMUTABLE.issuperset(map(type, value.values())):
            self.steps.append(partial(_refill, dict, value, value.copy()))
            return
        shared = self._walk([value], value, is_item)
        if self._tables and self._tables.watches_members:
            self._tables.note_reached(self._seen)
        while shared:
            shared = self._walk([each for table in shared for each in self._note(table, False)], value, is_item)

    def _walk(self, pending: list[Any], item: object, is_item: bool) -> list[Any]:
        """Note these objects and what they hold. Returns the large containers that are still to be noted."""
        large = []
        while pending:
            each = pending.pop()
            kind: type = type(each)
            if kind in IMMUTABLE or id(each) in self._seen:
                continue
            self._seen[id(each)] = each
            if _is_plain_object(kind):
                pending += (
                    self._note_fields(vars(each)) if (is_item and each is item) or not _holds_socket(each) else ()
                )
            elif isinstance(each, Journaled):
                each.snapshot = weakref.ref(self)
            elif self._tables and each is not item and isinstance(each, _SIZED) and len(each) > LARGE:
                if check := self._tables.check_for(each, item):
                    self.steps.append(check)
                    self._checks += (check,)
                else:
                    large.append(each)
            elif not isinstance(each, _LEFT_ALONE) and not type(each).__module__.startswith("pyarrow."):
                pending += self._note(each, is_item and each is item)
        return large

    def restore(self, *, strict: bool = True, checks_tables: bool = False) -> None:
        """Put the objects back.

        With `strict`, any object that cannot be put back fails the step. With `checks_tables`, a lookup table that has
        changed does so.
        """
        for step in reversed(self.steps.copy()):
            try:
                step()
            except StepError:
                if strict or (checks_tables and step in self._checks):
                    raise

    def _note(self, value: Any, is_item: bool) -> list[Any]:
        """Add the steps that restore one object, and return the objects that it holds."""
        kind: type = type(value)
        container, slots, is_opaque, is_resource = _layout(kind)
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            with suppress(OSError, ValueError):
                self.steps.append(partial(_seek, value, value.tell()))
            return []
        if not is_item and (is_resource or _holds_socket(value)):
            return []
        held: list[Any] = []
        if container is not None:
            saved: Any = dict(container.items(value)) if issubclass(container, dict) else list(value)
            self.steps.append(partial(_refill, container, value, saved))
            held += saved.values() if isinstance(saved, dict) else saved
        elif isinstance(value, tuple | frozenset):
            held += value
        elif is_opaque:
            self.steps.append(_note_opaque(value))
        if slots:
            present = {}
            for slot in slots:
                with suppress(AttributeError):
                    present[slot] = slot.__get__(value)
            self.steps.append(partial(_set_slots, value, slots, present))
            held += present.values()
        if (fields := getattr(value, "__dict__", None) if kind.__dictoffset__ else None) is not None:
            held += self._note_fields(fields)
        return held

    def _note_fields(self, fields: dict[str, Any]) -> list[Any]:
        if (state := fields.get(_ORM_STATE)) is None:
            return [fields]
        if is_in_step_session(state):
            return []
        self.steps.append(note_mapped(state, fields))
        return [each for each in fields.values() if type(each) not in IMMUTABLE and each is not state]


class Journaled:
    """A container that is too large to copy. It adds a step to the latest snapshot for each change instead."""

    snapshot: Callable[[], Snapshot | None] = staticmethod(lambda: None)


def are_flat_dicts(items: Sequence[Any]) -> bool:
    """A fast `is_flat` for many dicts, which are the commonest kind of item."""
    if set(map(type, items)) != {dict}:
        return False
    return IMMUTABLE.issuperset(map(type, chain.from_iterable(map(dict.values, items))))


def is_flat(item: object) -> bool:
    """Whether an item holds only values that cannot change, and so shares nothing with other items."""
    fields = item if type(item) is dict else getattr(item, "__dict__", None)
    return type(item) in IMMUTABLE or (fields is not None and IMMUTABLE.issuperset(map(type, fields.values())))


def contents_of(table: object, item_type: type) -> list[Any]:
    """All that a container holds. Mapped objects and other items are not entered, since each may change in its turn."""
    found: list[Any] = []
    level, seen = [table], {id(table)}
    passed_over = IMMUTABLE if issubclass(item_type, _SIZED) else IMMUTABLE | {item_type}
    while level:
        found += (held := gc.get_referents(*level))
        level = []
        for each in held:
            kind: type = type(each)
            if kind not in passed_over and id(each) not in seen and _is_data(kind):
                seen.add(id(each))
                level.append(each)
    return found


def members_of(contents: list[Any], item_type: type) -> Members:
    """The objects that `contents_of` did not enter, with their plain fields. Those in `ctx.session` are left out."""
    return {
        id(each): (each, {name: value for name, value in fields.items() if type(value) in IMMUTABLE})
        for each in contents
        if (type(each) is item_type or hasattr(type(each), "_sa_class_manager"))
        and (fields := getattr(each, "__dict__", None)) is not None
        and not (_ORM_STATE in fields and is_in_step_session(fields[_ORM_STATE]))
    }


@lru_cache(1024)
def _is_data(kind: type) -> bool:
    *_, is_resource = _layout(kind)
    return not (is_resource or issubclass(kind, _LEFT_ALONE) or hasattr(kind, "_sa_class_manager"))


@lru_cache(1024)
def _is_plain_object(kind: type) -> bool:
    """Whether all that its objects hold is in their `__dict__`."""
    is_special = issubclass(kind, (*_LEFT_ALONE, *_SIZED, Journaled, io.IOBase)) or kind.__module__.startswith(
        "pyarrow."
    )
    return bool(kind.__dictoffset__) and not is_special and not any(_layout(kind))


def _holds_socket(value: object) -> bool:
    fields = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    return bool(fields) and any(issubclass(kind, socket.socket) for kind in set(map(type, vars(value).values())))


@lru_cache(1024)
def _layout(kind: type) -> tuple[Any, list[Any], bool, bool]:
    """A class's built-in container, its slots, whether C code holds more of it, and whether it is a resource."""
    container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    python = [base for base in kind.__mro__[:-1] if not base.__flags__ & _WRITTEN_IN_C]
    slots = [each for base in python for each in vars(base).values() if isinstance(each, MemberDescriptorType)]
    is_opaque = any(base not in (*python, Generic, SimpleNamespace, object) for base in kind.__mro__)
    # Rewinding a connection or a client would break it. The ORM's own bookkeeping is restored with its object.
    is_resource = (
        (hasattr(kind, "__exit__") and not issubclass(kind, io.IOBase))
        or (container is None and kind.__module__.startswith(("sqlalchemy.", "batch_celery.runtime.")))
        or (container is None and kind.__module__.partition(".")[0] in _LIVE_MODULES)
        or (container is None and _is_django_machinery(kind))
    )
    return container, slots, is_opaque, is_resource


def _is_django_machinery(kind: type) -> bool:
    """Whether it is a field, a query, a storage or the like. An instance leads to those, but they are not its data."""
    names = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("django.")}
    return bool(names) and names.isdisjoint(_DJANGO_DATA)


def _refill(container: Any, value: Any, saved: Any) -> None:
    # The built-in methods, since those of an ORM collection would record this as a change.
    container.clear(value)
    if container is OrderedDict:
        for key, each in saved.items():
            container.__setitem__(value, key, each)
    else:
        (container.update if container in (dict, set) else container.extend)(value, saved)


def _refill_dicts(values: list[Any], saved: list[Any]) -> None:
    for value, fields in zip(values, saved, strict=True):
        _refill(dict, value, fields)


def _seek(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _set_slots(value: object, slots: list[Any], saved: dict[Any, Any]) -> None:
    for slot in slots:
        if slot in saved:
            slot.__set__(value, saved[slot])
        else:
            with suppress(AttributeError):
                slot.__delete__(value)


def _note_opaque(value: Any) -> Callable[[], object]:
    """Snapshot an object whose state is in C code, by pickling. If it cannot be restored, it must stay unchanged."""
    try:
        # An iterator that has ended stays so, whatever its state is set to.
        can_end = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
        if hasattr(value, "__setstate__") and not can_end and len(parts := value.__reduce_ex__(2)) > 2:
            state = copy.deepcopy(parts[2])
            return lambda: value.__setstate__(copy.deepcopy(state))
        before = pickle.dumps(value)
    except Exception:
        return partial(_refuse, value) if isinstance(value, Iterator) else bool
    return lambda: pickle.dumps(value) == before or _refuse(value)


def _refuse(value: object) -> NoReturn:
    raise StepError(
        f"An item holds a {type(value).__name__} that a failed call may have used up or changed, and that cannot be "
        "put back, so another call could give a wrong result. Give the item a list instead, or work on a copy."
    )
