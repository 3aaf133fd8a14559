"""Matches keys to a model's fields, and converts values by the rules that `TableWriter` has for columns."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence
from datetime import datetime, time
from decimal import Decimal
from functools import partial
from typing import Any

import sqlalchemy as sa
from django import db
from django.utils.functional import Promise

from batch_celery.django.writing.values import is_expression
from batch_celery.errors import InputError, StepError
from batch_celery.items.mappings import normalized_name
from batch_celery.items.sql.columns import HALF_UP, UnfitValue
from batch_celery.items.sql.writing import capacity
from batch_celery.items.sql.writing.kinds import parse_json
from batch_celery.items.sql.writing.target_column import TargetColumn
from batch_celery.items.values import AmbiguousValue, Formats, parser
from batch_celery.model.context import StepContext
from batch_celery.model.json_strings import JsonString

_SQL_TYPES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("CharField", "SlugField", "TextField"), lambda field: sa.String()),
    "DecimalField": lambda field: sa.Numeric(field.max_digits, field.decimal_places),
    "FloatField": lambda field: sa.Double(),
    "BooleanField": lambda field: sa.Boolean(),
    "DateField": lambda field: sa.Date(),
    "UUIDField": lambda field: sa.Uuid(),
}


class UnfitField(UnfitValue, db.DataError):
    """A value does not fit its field. It is also the error that Django raises when the database notices that."""


def find_field(model: Any, key: object) -> Any:
    """Case, spaces, hyphens and underscores matter only where they tell two fields apart."""
    meta = model._meta
    exact = {name: each for each in meta.concrete_fields for name in (each.name, each.attname) if not each.generated}
    if meta.pk.concrete:
        exact["pk"] = meta.pk
    loose = {each for name, each in exact.items() if normalized_name(name) == normalized_name(str(key))}
    if key in exact or len(loose) == 1:
        return exact.get(key) or loose.pop()
    if any(each.name == key for each in meta.many_to_many):
        raise StepError(f"{model.__name__}.{key} is many-to-many. Write instances of {model.__name__}.{key}.through.")
    near = difflib.get_close_matches(str(key), exact, 1)
    names = ", ".join(each.name for each in meta.concrete_fields if not each.generated)
    raise StepError(
        f"{model.__name__} has no field {key!r} to write{f' (is it {near[0]!r}?)' if near else ''}; it has {names}. "
        "Rename or drop the key in the processor."
    )


class Converter:
    """Converts the values of one field. A field with its own conversion, such as an encrypted one, does that itself."""

    def __init__(self, field: Any, ctx: StepContext, alias: str, formats: Formats, *, is_key: bool = False) -> None:
        self._name = f"{field.model.__name__}.{field.name}"
        self._element = None
        if hasattr(field, "base_field"):
            self._element = Converter(field.base_field, ctx, alias, formats)
        table, column = field.model._meta.db_table, field.column
        while field.is_relation:
            field = field.target_field
        is_djangos = all(
            getattr(getattr(type(field), name, None), "__module__", "django.").startswith("django.")
            for name in ("get_prep_value", "get_db_prep_value", "get_db_prep_save", "from_db_value", "db_type")
        )
        self._field, self._kind = field, field.get_internal_type() if is_djangos else ""
        self._is_integer = self._kind.endswith(("IntegerField", "AutoField"))
        self._range = db.connections[alias].ops.integer_field_range(self._kind) if self._is_integer else None
        self._column = None
        if self._is_integer or self._kind in _SQL_TYPES:
            sql_type = sa.BigInteger() if self._is_integer else _SQL_TYPES[self._kind](field)
            declared = sa.Table(table, sa.MetaData(), sa.Column(column, sql_type)).c[0]
            with ctx.read_connection() as connection:
                self._column = TargetColumn(declared, None, connection, formats)
            self._column.is_key = is_key
        parsed = {"DateTimeField": datetime, "TimeField": time}.get(self._kind)
        self._parse = parser(parsed, formats) if parsed else parse_json if self._kind == "JSONField" else None
        if self._element is not None:
            self._parse = parse_json

    def convert(self, values: Sequence[Any], *, from_text: bool) -> list[Any]:
        """With `from_text`, the values may be a file's cells: empty text is None, and text for JSON is parsed."""
        as_text = Promise if self._field.get_internal_type() == "JSONField" else (Promise, JsonString)
        converted = [str(each) if isinstance(each, as_text) else each for each in values]
        places = [place for place, each in enumerate(converted) if each is not None and not is_expression(each)]
        try:
            for place, value in zip(places, self._convert([converted[n] for n in places], from_text), strict=True):
                converted[place] = value
        except UnfitField:
            raise
        except AmbiguousValue as error:
            raise InputError(f"{self._name}: {error}.") from None
        except ValueError as error:
            text = str(error)
            raise UnfitField(text if text.startswith("Column ") else f"{self._name}: {text}") from None
        return converted

    def _convert(self, values: Sequence[Any], from_text: bool) -> Sequence[Any]:
        if from_text and not self._field.empty_strings_allowed and self._column is None:
            values = [None if each == "" and not isinstance(each, JsonString) else each for each in values]
        if from_text and self._parse is not None:
            values = [(self._parse(each) if each else None) if type(each) is str else each for each in values]
        if self._element is not None:
            # Django casts to the array's type, which clips every element that is too long.
            convert = partial(self._element.convert, from_text=False)
            return [convert(each) if isinstance(each, list | tuple) else each for each in values]
        if self._column is None:
            return values
        values = self._column.convert(values).values
        if self._kind in ("CharField", "SlugField") and self._field.max_length:
            capacity.check_length(values, self._field.max_length, any_excess=True)
        elif self._kind == "DecimalField":
            return [each and self._fit_decimal(each) for each in values]
        elif self._range is not None:
            # A negative number in a positive field breaks a CHECK or the type, which the database reports.
            for each in filter(None, values):
                if not -self._range[1] - 1 <= each <= self._range[1]:
                    raise ValueError(f"{each} is out of the range of a {self._kind}")
        return values

    def _fit_decimal(self, number: Decimal) -> Decimal:
        """SQLite would store any number, and Django would then fail to read the row."""
        places, digits = self._field.decimal_places, self._field.max_digits
        if places is None or digits is None:
            return number
        if not number.is_finite() or (rounded := HALF_UP.quantize(number, Decimal(1).scaleb(-places))).adjusted() >= (
            digits - places
        ):
            raise ValueError(f"{number} does not fit max_digits={digits} with decimal_places={places}")
        return rounded
