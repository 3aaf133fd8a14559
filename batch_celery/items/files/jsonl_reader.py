"""Reads JSON Lines files."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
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
from batch_celery.items.values import Formats, parser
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


class _JsonLayout(Layout):
    def __init__(self, start: int, row_spec: RowSpec | None, formats: Formats) -> None:
        super().__init__(start, 1)
        self._row_spec = row_spec
        self._parsers = {
            field.name: parser(field.kind, replace(formats, has_thousandths=field.has_thousandths))
            for field in (row_spec.fields if row_spec else ())
            if field.kind
        }
        self._fields = lru_cache(256)(self._match)

    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        items: list[object] = []
        for line in filter(bytes.strip, data.splitlines()):
            try:
                items.append(self._item(line.decode()))
            except (ValueError, RuntimeError) as fault:
                faults[len(items)] = fault
                items.append(None)
        return build_all(self._row_spec.build, items, faults) if self._row_spec and self._row_spec.build else items

    def _item(self, line: str) -> dict[str, object]:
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
        if self._row_spec is None:
            return record
        values, exact = {}, None
        for key, field in self._fields(tuple(record)):
            value = record[key]
            if type(value) is float and field.kind in (Decimal, int):
                exact = exact or _decode_exactly(line)  # A float has already lost digits.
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
