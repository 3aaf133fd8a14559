"""Makes Arrow arrays of Python values. Arrow alone would cut 1.5 to 1, or take a local time for UTC."""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

import pyarrow as pa
from pyarrow import types

_REFUSALS = (pa.ArrowException, ArithmeticError, TypeError, ValueError)
_MICROSECONDS = {"s": 1_000_000, "ms": 1000, "us": 1, "ns": 1}
_LARGEST_FLOATS = {16: 65504.0, 32: 3.4028235e38, 64: sys.float_info.max}


def is_text(kind: pa.DataType) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind))


PLAIN_TYPES: list[tuple[Callable[[pa.DataType], bool], type]] = [
    (is_text, str),
    (types.is_integer, int),
    (types.is_float64, float),
    (types.is_decimal, Decimal),
    (types.is_boolean, bool),
    (types.is_date32, date),
]
# Arrow either stores a value of this class exactly, or raises.
_EXACT = [
    *PLAIN_TYPES,
    (types.is_binary, bytes),
    (lambda kind: kind == pa.duration("us"), timedelta),
]


def exact_array(name: str, values: Sequence[Any], kind: pa.DataType, faults: dict[int, str]) -> pa.Array:
    """The column `name` as an array. A value that does not fit becomes null, and is noted in `faults` by its index."""
    exact = next((each for matches, each in _EXACT if matches(kind)), NoneType)
    with suppress(*_REFUSALS):
        is_ready = set(map(type, values)) <= {exact, NoneType}
        return pa.array(values if is_ready else [_fitted(value, kind) for value in values], kind)
    fitted = []
    for index, value in enumerate(values):
        try:
            pa.array([each := _fitted(value, kind)], kind)
        except _REFUSALS:
            each = None
            faults.setdefault(index, f"column {name!r}: {value!r:.80} does not fit {kind}")
        fitted.append(each)
    return pa.array(fitted, kind)


def _fitted(value: Any, kind: pa.DataType) -> object:
    """The value in the form that Arrow takes. Raises `ValueError` if Arrow would change it without an error."""
    if isinstance(value, enum.Enum):
        value = str(value.value) if is_text(kind) else value.value
    if value is None:
        return None
    if isinstance(value, str | UUID) and is_text(kind):
        return str(value)
    if isinstance(value, datetime) and types.is_timestamp(kind):
        is_exact = (value.tzinfo is None) == (kind.tz is None) and not value.microsecond % _MICROSECONDS[kind.unit]
    elif isinstance(value, time) and kind == pa.time64("us"):
        is_exact = value.tzinfo is None
    elif isinstance(value, int | float | Decimal) and types.is_floating(kind):
        number = float(value)
        is_too_large = abs(number) > _LARGEST_FLOATS[kind.bit_width] and abs(value) != math.inf
        value, is_exact = number, not is_too_large
    elif isinstance(value, int | float | Decimal) and types.is_decimal(kind):
        return Decimal(str(value))
    elif isinstance(value, float | Decimal) and types.is_integer(kind):
        value, is_exact = int(value), int(value) == value
    elif isinstance(value, list | tuple) and types.is_list(kind):
        return [_fitted(each, kind.value_type) for each in value]
    else:
        is_exact = pa.array([value], kind)[0].as_py() == value
    if not is_exact:
        raise ValueError
    return value
