"""The formats of stored JSON. Their keys and versions are written out, so that renaming code changes no stored data.

A new key needs no new version if an older release may ignore it and drop it. Any other change raises the version.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeVar

from batch_celery.errors import SchemaMismatch

T = TypeVar("T")

VERSION_KEY = "v"
REQUIRED: Final = object()

_REMEDY = "Run the version of batch-celery that stored it, or a later one, on every worker and client."


@dataclass(frozen=True)
class Format:
    """One kind of JSON object. One that has no version is of version 1."""

    what: str
    """Names it in errors, such as "checkpoint"."""
    version: int = 1

    def stamp(self, document: Mapping[str, Any]) -> dict[str, Any]:
        return {VERSION_KEY: self.version, **document}

    def open(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The object without its version. Raises SchemaMismatch if this release does not know that version."""
        document = dict(stored)
        found = document.pop(VERSION_KEY, 1)
        if found not in range(1, self.version + 1):
            raise SchemaMismatch(
                f"A stored {self.what} has the format version {found!r:.20}, but this version of batch-celery reads "
                f"none after {self.version}. {_REMEDY}"
            )
        return document

    def choose(self, tag: object, choices: Mapping[str, T]) -> T:
        """What a stored tag stands for. Raises SchemaMismatch for a tag that is not among the choices."""
        if not isinstance(tag, str) or tag not in choices:
            raise SchemaMismatch(
                f"A stored {self.what} has the tag {tag!r:.80}, but this version of batch-celery knows only "
                f"{', '.join(choices)}. {_REMEDY}"
            )
        return choices[tag]


class Key(NamedTuple):
    """The attribute that a stored key belongs to."""

    attribute: str
    absent: Any = REQUIRED
    """The value for which the key is left out. It belongs to the format, and does not follow the class's default."""


@dataclass(frozen=True, kw_only=True)
class RecordFormat(Format):
    """A format that holds the attributes of one object."""

    keys: Mapping[str, Key]

    def dump(self, record: object) -> dict[str, Any]:
        keys = self.keys.items()
        values = {name: value for name, key in keys if (value := getattr(record, key.attribute)) != key.absent}
        return self.stamp(values)

    def load(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The values by attribute, ready to pass to the class. Keys that a later release has added are ignored."""
        document = self.open(stored)
        if missing := [name for name, key in self.keys.items() if key.absent is REQUIRED and name not in document]:
            raise SchemaMismatch(f"A stored {self.what} lacks the key {missing[0]!r}. {_REMEDY}")
        return {
            key.attribute: document[name] if name in document else copy.copy(key.absent)
            for name, key in self.keys.items()
        }
