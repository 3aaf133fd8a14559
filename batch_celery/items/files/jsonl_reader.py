"""Reads JSON Lines files."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any, NoReturn, Unpack

from batch_celery.errors import DefinitionError
from batch_celery.items.files.control import Control
from batch_celery.items.files.file_reader import FileReader
from batch_celery.items.files.file_source import MAX_RECORD_SIZE
from batch_celery.items.files.layouts import Faults, Layout
from batch_celery.items.files.rows import Field, RowSpec, RowType
from batch_celery.items.files.storage.settings import Paths, StorageOptions
from batch_celery.items.files.text_columns import as_fault, build_all
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.mappings import dict_maker
from batch_celery.items.values import Formats, column_parser, parser
from batch_celery.model.item_protocols import Late


class JsonLinesReader(FileReader):
    """Reads one JSON object a line, as a dict or typed by `row`. The options are those of `CsvReader`."""

    def __init__(
        self,
        path: Late[Paths],
        row: RowType | None = None,
        *,
        control: Control | None = None,
        encoding: str = "utf-8",
        date_format: str | None = None,
        decimal: str | None = None,
        max_record_size: int = MAX_RECORD_SIZE,
        **storage: Unpack[StorageOptions],
    ) -> None:
        super().__init__(path, row, Formats(date_format, decimal), encoding, 0, max_record_size, **storage)
        self._use_control(control)
        if control is not None and (control.codes or control.counted_codes):
            raise DefinitionError("JSON Lines has no header or trailer with a code. Give Control its totals as values.")

    def layout(self, file: TextFile) -> Layout:
        return _JsonLayout(file.head()[0], self.row_spec, self.formats)


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:40]} is not a number that JSON or a float can hold")


def _finite(text: str) -> float:
    return value if math.isfinite(value := float(text)) else _refuse(text)


_decode = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite).decode
_decode_exactly = json.JSONDecoder(parse_float=Decimal).decode


def _record(line: str) -> dict[str, Any]:
    try:
        record = _decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON at character {error.pos + 1} ({error.msg}). Each line must hold one whole object"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"each line must hold one JSON object, not {line.strip()[:40]}")
    return record


def _each(make: Callable[[int], object], count: int, faults: Faults) -> list[Any]:
    """What `make` gives for each index, with None for the records that are at fault."""
    made: list[object] = [None] * count
    for index in range(count):
        if index not in faults:
            try:
                made[index] = make(index)
            except (ValueError, RuntimeError) as fault:
                faults[index] = fault
    return made


class _JsonLayout(Layout):
    def __init__(self, start: int, row_spec: RowSpec | None, formats: Formats) -> None:
        super().__init__(start, 1)
        self._row_spec = row_spec
        self._parsers: dict[str, Callable[[str], object]] = {}
        self._column_parsers: dict[str, Callable[[Sequence[str]], Sequence[object]]] = {}
        for field in row_spec.fields if row_spec else ():
            if field.kind:
                own = replace(formats, has_thousandths=field.has_thousandths)
                self._parsers[field.name] = parser(field.kind, own)
                self._column_parsers[field.name] = column_parser(field.kind, own)
        self._fields = lru_cache(256)(self._match)

    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        lines = list(filter(bytes.strip, data.splitlines()))
        records = _each(lambda index: _record(lines[index].decode()), len(lines), faults)
        if self._row_spec is None:
            return records
        items = None
        if not faults and len(set(map(tuple, records))) == 1:
            with suppress(Exception):  # Typing each record by itself finds the ones at fault.
                items = self._by_columns(records, lines)
        items = items or _each(lambda index: self._item(records[index], lines[index]), len(lines), faults)
        return build_all(self._row_spec.build, items, faults) if self._row_spec.build else items

    def _by_columns(self, records: list[dict[str, Any]], lines: list[bytes]) -> list[dict[str, object]]:
        """What `_item` gives for each of these records, which have the same keys. Empty if it cannot tell."""
        columns, exact = {}, list[Any]()
        for key, field in self._fields(tuple(records[0])):
            values: Sequence[Any] = [record[key] for record in records]
            kinds = set(map(type, values))
            if field.convert and not kinds.isdisjoint((list, dict)):
                return []  # The user's function may change these in place, so it must not get them twice.
            if float in kinds and field.kind in (Decimal, int):
                exact = exact or [_decode_exactly(line.decode()) for line in lines]
                values = [record[key] for record in exact]
            if kinds == {str} and field.kind is not None and all(map(str.strip, values)):
                values = self._column_parsers[field.name](values)
            elif kinds != {field.kind}:
                columns[field.name] = [self._value(field, value) for value in values]
                continue
            columns[field.name] = [field.convert(value) for value in values] if field.convert else list(values)
        return dict_maker(tuple(columns))(list(columns.values()))

    def _item(self, record: dict[str, Any], line: bytes) -> dict[str, object]:
        values, exact = {}, None
        for key, field in self._fields(tuple(record)):
            value = record[key]
            if type(value) is float and field.kind in (Decimal, int):
                exact = exact or _decode_exactly(line.decode())  # A float has already lost digits.
                value = exact[key]
            try:
                values[field.name] = self._value(field, value)
            except Exception as error:
                raise as_fault(error, key) from error
        return values

    def _match(self, keys: tuple[str, ...]) -> list[tuple[str, Field]]:
        assert self._row_spec is not None
        found = self._row_spec.match(keys)
        if missing := [field.name for field in self._row_spec.fields if field.required and field not in found.values()]:
            raise ValueError(f"the object lacks {', '.join(map(repr, missing))}")
        return [(keys[index], field) for index, field in found.items()]

    def _value(self, field: Field, value: object) -> object:
        kind = field.kind
        if value is None or (type(value) is str and kind not in (str, None) and not value.strip()):
            return field.empty()
        if kind is not None and type(value) is not kind:
            value = self._parsers[field.name](value) if type(value) is str else _retype(value, kind)
        return field.convert(value) if field.convert else value


def _retype(value: Any, kind: type) -> object:
    """Change a number's type where nothing is lost by it."""
    if type(value) in (int, Decimal):
        if kind is float:
            return _finite(str(value))
        if kind is Decimal or (kind is int and value == int(value)) or (kind is bool and value in (0, 1)):
            return kind(value)
    raise ValueError(f"{json.dumps(value, default=float):.60} is not of the type {kind.__name__}")
