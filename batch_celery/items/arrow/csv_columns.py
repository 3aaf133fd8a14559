"""Types the columns of a CSV block. Arrow converts plain spellings; the rest goes through `CsvReader`'s parsers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batch_celery.errors import DefinitionError
from batch_celery.items.arrow.values import PLAIN_TYPES, is_text
from batch_celery.items.files.csv.syntax import Syntax
from batch_celery.items.files.layouts import NULL, Faults
from batch_celery.items.files.rows import RowSpec, Scale
from batch_celery.items.files.text_columns import Columns, Sample
from batch_celery.items.values import Formats

_KINDS = [
    *PLAIN_TYPES,
    (lambda kind: types.is_timestamp(kind) and kind.unit in ("us", "ns"), datetime),
    (lambda kind: kind == pa.time64("us"), time),
]

# For each type: the bytes that a column may hold for Arrow to convert it, a probe text, and the probe's value. Arrow
# alone would accept "0x10" or "nan". If the file's formats give the probe another value, Arrow is not used for that
# column.
_DIGITS = b"0123456789-"
_PLAIN: dict[type | None, tuple[bytes, str, object]] = {
    int: (_DIGITS, "12", 12),
    float: (_DIGITS + b".", "1.25", 1.25),
    Decimal: (_DIGITS + b".", "1.25", Decimal("1.25")),
    bool: (b"01truefalseTRUEFALSE", "true", True),
    date: (_DIGITS, "2026-01-02", date(2026, 1, 2)),
    datetime: (_DIGITS + b"T :.+Z", "2026-01-02 03:04", datetime(2026, 1, 2, 3, 4)),
}
_MOST_DIGITS = {32: 9, 64: 18, 128: 38, 256: 76}


def row_type(schema: pa.Schema) -> dict[str, object]:
    """The Python types that stand for the schema's."""
    hints: dict[str, object] = {}
    for field in schema:
        kind: Any = next((kind for matches, kind in _KINDS if matches(field.type)), None)
        if kind is None:
            raise DefinitionError(
                f"Column {field.name!r} cannot be read from CSV as {field.type}. Use a string, integer, float64, "
                "decimal, bool, date32, timestamp('us') or time64('us'), and cast it in the processor."
            )
        if kind is Decimal:
            kind = Annotated[Decimal, Scale(field.type.scale)]
        hints[field.name] = kind | None if field.nullable and kind is not str else kind
    return hints


def arrow_can_split(syntax: Syntax, data: bytes) -> bool:
    """Whether the block is free of what Arrow would misread: escapes, NULL markers and text after a closing quote."""
    if any(marker is not None and marker.encode() in data for marker in (syntax.escapechar, syntax.null)):
        return False
    if not syntax.quotechar or syntax.quotechar.encode() not in data:
        return True
    quote, ends = re.escape(syntax.quotechar), rf"\x{ord(syntax.delimiter):02x}\r\n"
    field = f"(?:(?:{quote}[^{quote}]*{quote})+|[^{quote}{ends}][^{ends}]*)?"
    return bool(pc.match_substring_regex(pa.scalar(data), rf"\A(?:{field}[{ends}])*{field}\z").as_py())


class ArrowColumns(Columns):
    """Its items are the rows of one record batch."""

    def __init__(self, names: Sequence[str], row_spec: RowSpec | None, schema: pa.Schema | None) -> None:
        super().__init__(names, row_spec)
        self._schema = pa.schema((name, pa.string()) for name in names if name) if schema is None else schema
        self._plain: dict[int, bytes] = {}
        self._ambiguous_thousandths: set[int] = set()

    def choose_parsers(self, path: str, formats: Formats, sample: Sample, mark_if_unseen: str | None) -> None:
        super().choose_parsers(path, formats, sample, mark_if_unseen)
        for index, field in self.fields.items():
            if field.kind in _PLAIN:
                allowed, text, meaning = _PLAIN[field.kind]
                if self._values(index, [text], {})[0] == meaning:
                    self._plain[index] = allowed
                if field.kind in (float, Decimal) and self._values(index, ["1.234"], {})[0] is None:
                    self._ambiguous_thousandths.add(index)

    def items(self, columns: Sequence[pa.Array | Sequence[str]], faults: Faults) -> pa.RecordBatch:
        arrays = []
        for index, field in zip(self._used, self._schema, strict=True):
            texts = columns[index]
            if not isinstance(texts, pa.Array):
                texts = self._array(texts, field, faults)
            array = self._cast(index, texts, field)
            arrays.append(self._parse(index, texts, field, faults) if array is None else array)
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)

    def _array(self, texts: Sequence[str], field: pa.Field, faults: Faults) -> pa.Array:
        if not self.has_nulls:
            return pa.array(texts, pa.string())
        if not field.nullable:
            for place in (place for place, text in enumerate(texts) if text == NULL):
                faults.setdefault(place, ValueError(f"column {field.name!r}: a value is needed, but it is empty"))
        null = None if field.nullable and is_text(field.type) else ""
        return pa.array([null if text == NULL else text for text in texts], pa.string())

    def _cast(self, index: int, texts: pa.Array, field: pa.Field) -> pa.Array | None:
        if is_text(field.type):
            return texts.cast(field.type)
        data, lengths = texts.buffers()[2].to_pybytes(), pc.binary_length(texts)
        extremes = pc.min_max(lengths).as_py()
        if index not in self._plain or data.translate(None, self._plain[index]):
            return None
        if not (extremes["min"] or field.nullable) or _may_be_misread(field.type, texts, data, extremes["max"]):
            return None
        if index in self._ambiguous_thousandths and pc.any(pc.match_substring_regex(texts, r"\.\d{3}$")).as_py():
            return None
        if not extremes["min"]:
            texts = pc.if_else(pc.equal(lengths, 0), None, texts)
        with suppress(pa.ArrowInvalid):
            return texts.cast(field.type)
        return None

    def _parse(self, index: int, texts: pa.Array, field: pa.Field, faults: Faults) -> pa.Array:
        name = self._names[index]
        values: list[Any] = list(self._values(index, texts.to_pylist(), faults))
        if getattr(field.type, "tz", None) or types.is_time(field.type):
            for place, value in enumerate(values):
                if value is not None and (value.tzinfo is None) != types.is_time(field.type):
                    has = "has no" if value.tzinfo is None else "has an"
                    faults.setdefault(place, ValueError(f"column {name!r}: {value} {has} offset, unlike {field.type}"))
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, field.type)
        for place, value in enumerate(values):
            try:
                pa.scalar(value, field.type)
            except (pa.ArrowException, OverflowError):
                faults.setdefault(place, ValueError(f"column {name!r}: {value} does not fit {field.type}"))
                values[place] = None
        return pa.array(values, field.type)


def _may_be_misread(kind: pa.DataType, texts: pa.Array, data: bytes, longest: int) -> bool:
    """Whether Arrow might accept a wrong value here.

    It lets a long decimal wrap around and a long float become infinite. It also accepts the year 0, and an hour without
    minutes.
    """
    if types.is_decimal(kind):
        return bool(longest + max(kind.scale, 0) > _MOST_DIGITS[kind.bit_width])
    if types.is_timestamp(kind) and pc.any(pc.match_substring_regex(texts, r"[T ]\d\d($|[^:])")).as_py():
        return True
    return b"0000-" in data if types.is_temporal(kind) else longest > 99
