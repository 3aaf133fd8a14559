"""Turns an Arrow batch into COPY's text format, without making Python rows of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
from pyarrow import compute, csv, types

from batch_celery.items.sql.writing.target_column import TargetColumn
from batch_celery.items.values import TYPES

_BLOCK_ROWS = 4096  # The server takes one block while the next is being formatted.
# The backslash must come first. COPY would take a quote as it is, but Arrow refuses to write one without quoting it.
_ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r", '"': r"\042"}

# For each kind of column, the Arrow types whose text PostgreSQL reads as the very same value.
_EXACT: dict[type | None, tuple[Callable[[pa.DataType], bool], ...]] = {
    str: (types.is_string, types.is_large_string, types.is_integer),
    int: (types.is_integer,),
    float: (types.is_float64,),
    Decimal: (types.is_decimal, types.is_integer),
    bool: (types.is_boolean,),
    date: (types.is_date32,),
}


def text_blocks(
    batch: pa.RecordBatch, columns: Sequence[TargetColumn], defaults: Mapping[TargetColumn, Sequence[object]]
) -> Iterator[memoryview] | None:
    """Return None if a column needs SQLAlchemy's own handling, as JSON, enums and custom types do."""
    if any(each.custom or each.kind not in TYPES for each in (*columns, *defaults)):
        return None
    arrays = [*map(_loadable, batch.columns, columns), *map(_as_texts, defaults.values())]
    return _as_lines(pa.table(list(map(_escaped, arrays)), names=[str(place) for place in range(len(arrays))]))


def has_empty_values(array: pa.Array) -> bool:
    """Whether a value is null, or is text with nothing but whitespace."""
    if array.null_count or types.is_integer(array.type):
        return bool(array.null_count)
    return not all(str(each).strip() for each in array.to_pylist())


def extremes(array: pa.Array, column: TargetColumn) -> Sequence[object]:
    """Some of a column's ids, including the lowest and the highest."""
    if types.is_integer(array.type):
        return list(compute.min_max(array).as_py().values())
    return column.convert(array.to_pylist()).values


def _loadable(array: pa.Array, column: TargetColumn) -> pa.Array:
    """The array itself if its text stores the right values. Otherwise its values are converted in Python."""
    if types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    loses_fraction = types.is_decimal(array.type) and column.scale == 0 and array.type.scale > 0
    if any(is_exact(array.type) for is_exact in _EXACT.get(column.kind, ())) and not loses_fraction:
        return array
    if column.kind is datetime and types.is_timestamp(array.type) and column.fraction_digits == 6:
        with suppress(pa.ArrowInvalid):  # Nanoseconds would be lost.
            return array.cast(pa.timestamp("us", "UTC" if array.type.tz and column.keeps_zone else None))
    return _as_texts(column.convert(array.to_pylist()).values)


def _as_texts(values: Sequence[object]) -> pa.Array:
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _escaped(array: pa.Array) -> pa.Array:
    """The array with its nulls and special characters spelt as COPY needs them."""
    if types.is_string(array.type) or types.is_large_string(array.type):
        data = b"".join(chunk.buffers()[2] or b"" for chunk in getattr(array, "chunks", [array]))
        for special, escaped in _ESCAPES.items():
            if special.encode() in data:
                array = compute.replace_substring(array, special, escaped)
    return array.cast(pa.large_string()).fill_null(r"\N") if array.null_count else array


def _as_lines(table: pa.Table) -> Iterator[memoryview]:
    """PostgreSQL loads this format in a sixth less time than CSV."""
    options = csv.WriteOptions(include_header=False, batch_size=_BLOCK_ROWS, delimiter="\t", quoting_style="none")
    for start in range(0, len(table), _BLOCK_ROWS):
        sink = pa.BufferOutputStream()
        csv.write_csv(table.slice(start, _BLOCK_ROWS), sink, options)
        yield memoryview(sink.getvalue()).cast("B")
