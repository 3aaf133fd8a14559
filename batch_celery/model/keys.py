"""The keys by which items are grouped or partitioned, and what a reader may offer to make that cheap."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import MAX_PREC, Context, Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, Generic, TypeAlias, TypeVar
from uuid import UUID

from batch_celery.errors import DefinitionError, StepError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BadRecord
from batch_celery.model.raising import contextmanager

T = TypeVar("T")

By: TypeAlias = str | Sequence[str] | Callable[[Any], object]
"""A field's name, several names, or a function of the item."""

_EXACT = Context(MAX_PREC)
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


class ItemKey:
    def __init__(self, by: By, owner: str) -> None:
        self.function = by if callable(by) else None
        self.fields: list[str] = [by] if isinstance(by, str) else list(by) if isinstance(by, list | tuple) else []
        """Empty if a function gives the key."""
        if self.function is None and not (self.fields and all(isinstance(name, str) for name in self.fields)):
            raise DefinitionError(
                f"The by= of {owner} must be a field's name, a list of names or a function of the item, not {by!r:.80}."
            )
        self._owner = owner

    def of(self, item: object) -> object:
        """The item's key. With several fields it is a tuple."""
        try:
            if self.function is not None:
                key = self.function(item)
                return tuple(key) if isinstance(key, list) else key
            if len(self.fields) == 1:
                return _field(item, self.fields[0])
            return tuple(_field(item, name) for name in self.fields)
        except Exception as error:
            # This is never skipped, because nobody could say which group or partition has lost the item.
            raise StepError(
                f"The by= of {self._owner} finds no key in {item!r:.200}: {error!r}. Name fields that the reader's "
                "items have, or give a function that works for every item."
            ) from error

    def named(self, key: Any) -> dict[str, object]:
        """A key's values by their fields."""
        return dict(zip(self.fields, key if len(self.fields) > 1 else [key], strict=False))

    def show(self, key: object) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in (self.named(key) or {"key": key}).items())


def _field(item: Any, name: str) -> object:
    if type(item) is dict or isinstance(item, Mapping):
        return item[name]
    # A foreign key of Django's stands for its id, which takes no query.
    relation = getattr(getattr(type(item), name, None), "field", None)
    return getattr(item, getattr(relation, "attname", name))


class Group(list[T]):
    """The items of one key, in input order. It has that `key`, and an attribute for each field of it."""

    key: Any

    def __init__(self, items: Iterable[T] = (), key: object = None, fields: Mapping[str, object] | None = None) -> None:
        super().__init__(items)
        vars(self).update(fields or {}, key=key)


def key_digest(key: object) -> str:
    """A digest that equal keys share, in every process. Checkpoints rely on it, so it must never change."""
    return _digest(_text(key, loosely=False), 12).hex()


def partition_number(key: object, count: int) -> int:
    """A key's partition, from 0. Keys that a database may take for equal, such as 7 and "007", share one.

    A restart relies on it, so it must never change.
    """
    return int.from_bytes(_digest(_text(key, loosely=True), 8)) % count


def _digest(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


def _text(key: object, *, loosely: bool) -> str:
    """One text for equal keys. Unless `loosely`, it also tells their kinds apart."""
    if isinstance(key, Enum):
        key = key.value
    if isinstance(key, int):
        kind, text = "number", str(int(key))
    elif isinstance(key, str):
        kind, text = "text", unicodedata.normalize("NFKC", key).strip().casefold() if loosely else str(key)
        if loosely and _NUMBER.fullmatch(text):
            text = _number(Decimal(text))
    elif isinstance(key, tuple):
        kind, text = "tuple", json.dumps([_text(part, loosely=loosely) for part in key])
    elif isinstance(key, float | Decimal):
        kind, text = "number", _number(Decimal(str(key)))
    elif isinstance(key, bytes):
        kind, text = "bytes", key.hex()
    elif key is None or isinstance(key, date | time | timedelta | UUID | PurePath):
        kind, text = "other", str(key.astimezone(UTC) if isinstance(key, datetime) and key.tzinfo else key)
    else:
        raise StepError(
            f"A {type(key).__name__} cannot be a key, because it may differ between processes: {key!r:.80}. Give by= "
            "a field or a function with text, a number, a date, a UUID, or a tuple of those."
        )
    return text if loosely else f"{kind} {text}"


def _number(number: Decimal) -> str:
    return format(number.normalize(_EXACT), "f") if number else "0"


@dataclass(frozen=True)
class Unreadable:
    """A bad record that a reader has yet to move past."""

    error: BadRecord
    fields: Mapping[str, object] = field(default_factory=dict)
    """Those of its values that could be read, as its item would have had them."""


class Peeking(Generic[T]):
    """A built-in reader that can show its next item. A group then ends without reading into the next one."""

    def peek(self) -> Sequence[T | Unreadable]:
        """What the next read will meet: one thing, or nothing at the end. The checkpoint stays before it."""
        raise NotImplementedError


class Rereading:
    """A built-in reader of rows that the step may change."""

    def read_again(self, indexes: Sequence[int]) -> Sequence[object]:
        """These items of the open chunk, as the step has left them. Those that nobody would read are left out."""
        raise NotImplementedError


class CheckingWrites:
    """A built-in reader whose `checkpoint` checks what the step has written to the chunk's rows."""

    may_repeat = False
    """Set by a step that passes over a row which it has had before."""

    def set_aside(self) -> AbstractContextManager[None]:
        """End the open chunk, which is to be written after later ones have been read.

        Inside the block that is returned, the reader is back at this chunk's end, with this chunk open. The step
        writes it and calls `checkpoint` there, and reads nothing.
        """
        raise NotImplementedError


@contextmanager
def back_at(reader: object, inner: AbstractContextManager[None] | None = None, **state: object) -> Iterator[None]:
    """For `set_aside`: a block in which the reader has these attributes. `inner` is that of a reader inside it."""
    present = {name: getattr(reader, name) for name in state}
    vars(reader).update(state)
    try:
        with inner or nullcontext():
            yield
    finally:
        vars(reader).update(present)


class Querying:
    """A built-in reader whose database can sort and split its rows by a key."""

    def sort_by(self, ctx: StepContext, fields: Sequence[str]) -> bool:
        """From now on, order by these fields first. False if one is not a column. Call it on a copy, before `open`."""
        raise NotImplementedError

    def ranges_of(self, ctx: StepContext, name: str, parts: int) -> Mapping[str, Mapping[str, Any]] | None:
        """Like `partitions`, with each value of this field in one partition. None if it cannot be compared so."""
        raise NotImplementedError
