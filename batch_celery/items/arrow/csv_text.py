"""Formats an Arrow batch as `CsvWriter` formats its rows, without making Python rows of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batch_celery.items.arrow.values import is_text
from batch_celery.items.files.writing.csv_cells import LINE_END
from batch_celery.model.formulas import may_hold_formula

Cells: TypeAlias = Callable[[Sequence[Any]], Sequence[str]]
"""Gives the text of each Python value."""

_PLAIN_SCALES = range(7)
"""With any other scale, Arrow writes some decimals with an exponent."""


def csv_text(batch: pa.RecordBatch | pa.Table, names: Sequence[str], delimiter: str, cells: Cells) -> bytes:
    """The lines in UTF-8. A name that the batch lacks gives empty cells."""
    if not (names and len(batch)):
        return b""
    columns = []
    for name in names:
        array = batch[name] if name in batch.schema.names else pa.nulls(len(batch), pa.string())
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        columns.append(_quoted(pc.fill_null(_texts(array, cells), ""), delimiter))
    if len(columns) == 1:  # A reader would pass over an empty line.
        columns = [pc.if_else(pc.equal(columns[0], ""), '""', columns[0])]
    lines = pa.ListArray.from_arrays([0, len(batch)], pc.binary_join_element_wise(*columns, delimiter))
    return _data(pc.binary_join(lines, LINE_END)) + LINE_END.encode()


def _texts(array: pa.Array, cells: Cells) -> pa.Array:
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if types.is_integer(kind) or types.is_boolean(kind) or (types.is_decimal(kind) and kind.scale in _PLAIN_SCALES):
        return array.cast(pa.string())
    if is_text(kind):
        return _guarded(array.cast(pa.string()), cells)
    if types.is_date32(kind) or kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        pc.min_max(array).as_py()  # Raises for a year that Python does not have, as the rows would.
        return array.cast(pa.string()) if types.is_date32(kind) else _iso_times(array)
    return _through_python(array, cells)


def _through_python(array: pa.Array, cells: Cells) -> pa.Array:
    return pa.array(cells(array.to_pylist()), pa.string())


def _iso_times(array: pa.Array) -> pa.Array:
    texts = array.cast(pa.timestamp("us")).cast(pa.string())
    texts = pc.replace_substring(pc.binary_replace_slice(texts, 10, 11, "T"), ".000000", "")
    return texts if array.type.tz is None else pc.binary_join_element_wise(texts, "+00:00", "")


def _guarded(texts: pa.Array, cells: Cells) -> pa.Array:
    """Only the texts that may be formulas go through Python."""
    data = _data(texts)
    if data.isascii() and not any(mark in data for mark in b"=+-@\t\r"):
        return texts
    starts = pc.utf8_slice_codeunits(texts, 0, 1)
    if not (risky := [each for each in starts.unique().to_pylist() if each and may_hold_formula([each])]):
        return texts
    doubtful = pc.is_in(starts, pa.array(risky, pa.string()))
    return pc.replace_with_mask(texts, doubtful, _through_python(texts.filter(doubtful), cells))


def _quoted(texts: pa.Array, delimiter: str) -> pa.Array:
    data = _data(texts)
    if not (marks := [mark for mark in (delimiter, '"', "\r", "\n") if mark.encode() in data]):
        return texts
    needs_quotes = pc.match_substring(texts, marks[0])
    for mark in marks[1:]:
        needs_quotes = pc.or_(needs_quotes, pc.match_substring(texts, mark))
    escaped = pc.replace_substring(texts, '"', '""') if '"' in marks else texts
    quoted = pc.binary_join_element_wise('"', escaped, '"', "")
    return quoted if needs_quotes.true_count == len(texts) else pc.if_else(needs_quotes, quoted, texts)


def _data(texts: pa.Array) -> bytes:
    """All the texts one after another."""
    _, offsets, data = texts.buffers()
    bounds = memoryview(offsets).cast("i")
    return b"" if data is None else bytes(data[bounds[texts.offset] : bounds[texts.offset + len(texts)]])
