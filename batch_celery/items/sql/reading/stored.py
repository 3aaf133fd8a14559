"""What `SqlReader` and the range partitioners store: the reader's checkpoint, and the values of partitions.

The keys are written out here, so that renaming an attribute changes nothing that is stored. A partition's values are
also what user code sees as `ctx.partition`. They have no tag for their kind, because a user's partitioner may return
any values. Their keys show the kind.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

from batch_celery.errors import InputError

StoredValue: TypeAlias = int | float | str | bytes | Decimal | date | timedelta | None
StoredKey: TypeAlias = list[StoredValue]
"""The values that one row has in the reader's key columns."""

_POSITION_KEYS = {"key", "after", "through"}


def stored_key(values: Sequence[object]) -> StoredKey:
    """Make the driver's values fit to be stored. Other types, such as inet, become text that the database parses."""
    return [value if isinstance(value, StoredValue) else _storable(value) for value in values]


def _storable(value: object) -> bytes | str:
    return bytes(value) if isinstance(value, memoryview) else str(value)  # psycopg2 gives binary values so.


@dataclass(frozen=True)
class Position:
    """The checkpoint of a `SqlReader`. The rows after the key `after`, up to and including `through`, are left."""

    key_names: list[str]
    after: StoredKey | None
    """None before the first row."""
    through: StoredKey | None
    """None if there are no rows."""

    def dump(self) -> dict[str, object]:
        return {"key": self.key_names, "after": self.after, "through": self.through}

    def check_key(self, key_names: list[str], step: str) -> None:
        if self.key_names != key_names:
            raise InputError(
                f"Step {step!r} began reading in the order {self.key_names}, but its key is now {key_names}. Restore "
                "the key and restart. Or undo what the job has written, and launch with --new, which repeats the "
                "whole job."
            )

    @classmethod
    def load(cls, stored: object, reader: str = "SqlReader") -> Position:
        if not isinstance(stored, Mapping) or not stored.keys() >= _POSITION_KEYS:
            raise InputError(
                f"The step's checkpoint, {stored!r:.80}, is not one of {reader}'s. Restore the reader that the step "
                "began with, and restart. Or undo what the job has written, and launch with --new, which repeats the "
                "whole job."
            )
        return cls(stored["key"], stored["after"], stored["through"])


@dataclass(frozen=True)
class KeyShare:
    """The values of a partition that `SqlReader` planned itself."""

    start: Position
    """The partition's rows, as the position at which its reader starts."""
    last: StoredKey | None
    """The key at which the last partition of the plan ends."""

    def dump(self) -> dict[str, object]:
        return self.start.dump() | {"last": self.last}

    @classmethod
    def find(cls, partition: Mapping[str, Any]) -> KeyShare | None:
        """None if the partition is of another kind."""
        return cls(Position.load(partition), partition.get("last")) if partition.keys() >= _POSITION_KEYS else None


@dataclass(frozen=True)
class ColumnRange:
    """The values of a partition from `key_ranges` or `date_ranges`. `end` is not included. An open side is None."""

    column_name: str | None
    start: StoredValue
    end: StoredValue
    seconds: Sequence[StoredValue] | None = None
    """`start` and `end` as seconds since 1970, if the database returns the column as local time."""

    def dump(self) -> dict[str, object]:
        stored: dict[str, object] = {} if self.column_name is None else {"column": self.column_name}
        stored |= {"start": self.start, "end": self.end}
        return stored if self.seconds is None else stored | {"seconds": list(self.seconds)}

    @classmethod
    def find(cls, partition: Mapping[str, Any]) -> ColumnRange | None:
        """None if the partition is of another kind."""
        if not partition.keys() >= {"start", "end"}:
            return None
        return cls(partition.get("column"), partition["start"], partition["end"], partition.get("seconds"))
