"""Checks that the items of each key stand in one run. The keys that were seen are kept on disk, to hold memory flat."""

from __future__ import annotations

import sqlite3
from contextlib import closing, suppress
from typing import Any, NoReturn, cast

from batch_celery.errors import InputError
from batch_celery.model.item_protocols import BadRecord, Origin, Reader
from batch_celery.model.keys import ItemKey, Peeking, Unreadable, key_digest

UNKNOWN = object()
"""The key of a bad record that does not show it."""

_ITEMS_PER_CHECKPOINT = 2000


def key_of(item: object, key: ItemKey) -> object:
    if not isinstance(item, Unreadable):
        return key.of(item)
    is_known = key.fields and all(item.fields.get(name) is not None for name in key.fields)
    return key.of(item.fields) if is_known else UNKNOWN


def move_past(reader: Reader[Any]) -> None:
    """Read what `peek` has shown, and drop it."""
    with suppress(BadRecord):
        reader.read_into([], 1)


def check_runs(reader: Reader[Any], key: ItemKey, *, is_sorted: bool) -> None:
    """Read an open reader to its end, and raise `InputError` at a key that comes back."""
    peek, previous, count = cast(Peeking[Any], reader).peek, UNKNOWN, 0
    # A database's order can be trusted unless the key has text. A collation may put "a" on both sides of "A".
    if is_sorted and not any(isinstance(part, str) for item in peek() for part in key.named(key.of(item)).values()):
        return
    # With no name, SQLite makes a temporary file, which it deletes even if the process is killed.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY) WITHOUT ROWID")
        while ahead := peek():
            if (present := key_of(ahead[0], key)) is not UNKNOWN and (previous is UNKNOWN or present != previous):
                previous = present
                if not seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key_digest(present)]).rowcount:
                    _refuse(key.show(present), _origin(reader, ahead[0]), is_sorted=is_sorted)
            move_past(reader)
            if (count := count + 1) % _ITEMS_PER_CHECKPOINT == 0:
                reader.checkpoint()  # A reader keeps the origins of its items until then.


def _origin(reader: Reader[Any], ahead: object) -> Origin | None:
    if isinstance(ahead, Unreadable):
        return ahead.error.origin
    reader.checkpoint()
    move_past(reader)
    return reader.locate(0)


def _refuse(key: str, origin: Origin | None, *, is_sorted: bool) -> NoReturn:
    place = "" if origin is None or origin.source is None else f" in {origin.source}"
    place += "" if origin is None or origin.line is None else f", line {origin.line}"
    remedy = (
        "The database sorts another text as equal to it. Select the key in one spelling, as with lower()"
        if is_sorted
        else "Sort the input by the key"
    )
    raise InputError(f"{key} comes back{place}, after other keys, so it would give two groups. {remedy}, then restart.")
