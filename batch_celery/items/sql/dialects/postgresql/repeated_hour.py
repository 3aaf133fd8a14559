"""Tells apart the times in the hour that occurs twice when daylight saving ends.

The driver returns them in the session's zone. Python compares two times of one zone by the clock alone, so it takes
02:30 in summer time and 02:30 in winter time for equal. With fixed offsets they differ.
"""

from datetime import datetime, timezone

TIMESTAMPTZ_OID = 1184


def with_fixed_offset(value: object) -> object:
    if isinstance(value, datetime) and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=timezone(offset), fold=0)
    return value


def unambiguous(value: datetime) -> object:
    """The time with a fixed offset if it is in the repeated hour, and otherwise unchanged."""
    is_repeated = value.replace(fold=1 - value.fold).utcoffset() != value.utcoffset()
    return with_fixed_offset(value) if is_repeated else value
