"""Turns values into the text of a CSV file. It works by column, where one test often settles all the values."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from decimal import Context, Decimal
from functools import lru_cache
from types import NoneType
from typing import Any

from batch_celery.items.files.writing.json_text import json_bytes
from batch_celery.model.formulas import is_formula, may_hold_formula

LINE_END = "\r\n"

# Days repeat, and looking one up is quicker than formatting it.
_day = lru_cache(8192)(date.isoformat)
_decimal = Context(capitals=1).to_sci_string  # The same as `str`, which has to look up the thread's context each time.


def cells(values: Sequence[Any], *, escape_formulas: bool) -> Sequence[str]:
    """The text of each value, without quotes."""
    types = set(map(type, values))
    if NoneType in types:
        texts = iter(cells([value for value in values if value is not None], escape_formulas=escape_formulas))
        return ["" if value is None else next(texts) for value in values]
    if types == {str} and not (escape_formulas and may_hold_formula(values)):
        return values
    if types <= {int, float}:
        return list(map(repr, values))
    if types == {Decimal} and "E" not in "".join(plain := list(map(_decimal, values))):
        return plain
    if types == {bool}:
        return ["true" if value else "false" for value in values]
    if types == {date}:
        return list(map(_day, values))
    if types == {datetime}:
        return list(map(datetime.isoformat, values))
    return [_cell(value, escape_formulas) for value in values]


def lines(columns: Sequence[Sequence[str]], delimiter: str) -> str:
    """What `csv.writer` makes of these cells. It looks at each character by itself, which takes four times as long."""
    columns = [_quoted(texts, delimiter) for texts in columns]
    if len(columns) == 1:  # A reader would pass over an empty line.
        columns = [[text or '""' for text in columns[0]]]
    return LINE_END.join(map(delimiter.join, zip(*columns, strict=True))) + LINE_END


def _quoted(texts: Sequence[str], delimiter: str) -> Sequence[str]:
    whole = "".join(texts)
    if '"' in whole or "\n" in whole or "\r" in whole:
        return [
            '"' + text.replace('"', '""') + '"'
            if delimiter in text or '"' in text or "\n" in text or "\r" in text
            else text
            for text in texts
        ]
    return [f'"{text}"' if delimiter in text else text for text in texts] if delimiter in whole else texts


def _cell(value: object, escape_formulas: bool) -> str:
    if type(value) is not str:
        if isinstance(value, enum.Enum):
            value = value.value
        if value is None:
            return ""
        if isinstance(value, bool | Mapping | list | tuple):
            return json_bytes(value).decode()
        if isinstance(value, int | float):
            return str(value)
        if isinstance(value, Decimal):
            return format(value, "f")
        if isinstance(value, date | time):
            return value.isoformat()
        value = json_bytes(value).decode()[1:-1] if isinstance(value, bytes) else str(value)
    return f"'{value}" if escape_formulas and is_formula(value) else value
