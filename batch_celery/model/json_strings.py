"""Tells a string that a JSON column held from text that spells JSON."""

from collections.abc import Iterable
from typing import Any


class JsonString(str):
    """A string that was read from a JSON column. Other text is parsed for such a column, so "12" would become 12."""

    __slots__ = ()


def mark_json_strings(record: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Change the record in place. `names` are those of its JSON columns."""
    for name in names:
        if type(record.get(name)) is str:
            record[name] = JsonString(record[name])
    return record
