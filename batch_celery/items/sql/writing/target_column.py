"""Converts a chunk's values for one column of a table, so that every database stores the same thing."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Real
from operator import attrgetter
from types import NoneType
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from batch_celery.db.rejections import CONVERSION_ERRORS
from batch_celery.errors import InputError, StepError
from batch_celery.items.numbers import ambiguous, could_be_grouped
from batch_celery.items.sql.aliases import Column, SqlType
from batch_celery.items.sql.columns import UnfitValue, Values
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.dialects.protocols import TextCheck
from batch_celery.items.sql.writing import capacity
from batch_celery.items.sql.writing.kinds import as_text, kind_of, parse_json, python_type_of
from batch_celery.items.values import TYPES, AmbiguousValue, Formats, column_parser, parser
from batch_celery.model.json_strings import JsonString

_THREE_PLACES = Decimal("0.001")
_BARE_AMOUNT = re.compile(r"[-+\d.,\s]*")


class TargetColumn:
    """A column that is written to. `kind` is the Python type that it stores, or None if that is not known.

    `stored` is its type in the database. If the user's `Table` differs from it in size or zone, `stored` counts.
    """

    def __init__(
        self,
        column: Column,
        stored: SqlType | None,
        connection: sa.Connection,
        formats: Formats,
        *,
        is_element: bool = False,
    ) -> None:
        self.column = column
        self.is_key = False
        """An upsert matches rows by this column, so rounding could make two keys equal."""
        self.text_check: TextCheck | None = None
        """The dialect's check, if the database may change a text in this column without an error."""
        self._dialect = dialect = table_dialect(connection)
        driver_type = column.type.dialect_impl(connection.dialect)
        self._processor = driver_type.bind_processor(connection.dialect)
        self.custom = isinstance(column.type, sa.TypeDecorator) and not isinstance(column.type, sa.Interval)
        """The column has the user's own `TypeDecorator`, which converts the values itself."""
        self.type: Any = driver_type if self.custom else column.type
        """The column's type, without any domain or `TypeDecorator` around it."""
        while hasattr(self.type, "data_type") or (self.custom and isinstance(self.type, sa.TypeDecorator)):
            self.type = self.type.impl_instance if isinstance(self.type, sa.TypeDecorator) else self.type.data_type
        self.kind = kind_of(self.type)
        if self.kind is date and self._processor and not self.custom:
            self._processor = lru_cache(1 << 14)(self._processor)  # Dates repeat, and are slow to format.
        self._stored: Any = stored if stored is not None and kind_of(stored) is self.kind else self.type
        self.scale: int | None = getattr(self._stored, "scale", None)
        if self.kind is Decimal and self.scale is None and dialect.stores_exact_decimals:
            self.scale = self.type.scale if getattr(self._stored, "precision", None) is None else 0
        # Fractions are rounded away only if the user chose a column without decimal places. The user did not if the
        # `Table` says otherwise, or if the column has what the database makes of a plain NUMERIC.
        self._refuses_fractions = (
            self.kind is Decimal
            and self.scale == 0
            and (self.type.scale != 0 or dialect.is_default_decimal(self._stored))
        )
        self.fraction_digits = dialect.fraction_digits(self._stored) if self.kind in (datetime, time) else 6
        self._knows_decimal_mark = formats.decimal is not None
        self._replaces_zero = column is column.table.autoincrement_column and dialect.replaces_zero_id(connection)
        self.keeps_zone = dialect.stores_time_zones and getattr(self._stored, "timezone", False)
        self._shifts_utc = dialect.shifts_utc_times(connection, self._stored)
        if self.kind is not None and self.kind in TYPES:
            self._parse, self._parse_all = parser(self.kind, formats), column_parser(self.kind, formats)
        self._is_element = is_element
        self._element: TargetColumn | None = None
        """Converts the values in an array, or an amount of money. The database would parse them by its own rules."""
        element_type = dialect.element_type(self._stored)
        if not self.custom and kind_of(element_type) in TYPES:
            # It has the same names, for error messages.
            element = sa.Table(column.table.name, sa.MetaData(), sa.Column(column.name, element_type)).c[0]
            self._element = TargetColumn(element, element_type, connection, formats, is_element=True)

    def convert(self, values: Sequence[object]) -> Values:
        """Return the values as the column's SQLAlchemy type takes them, or raise `UnfitValue`."""
        fitted = self._fit(Values.of(values))
        if self._replaces_zero and 0 in fitted.values:
            problem = "MySQL would replace 0 with a generated id. Add NO_AUTO_VALUE_ON_ZERO to its sql_mode"
            raise self._unfit(problem, fitted.values.index(0))
        if self._element is not None:
            return self._convert_elements(fitted.values, self._element)
        try:
            return fitted if self.custom else Values(self._within_capacity(fitted.values, values), fitted.types)
        except UnfitValue as error:
            raise self._unfit(str(error), error.index) from None

    def _convert_elements(self, values: Sequence[object], element: TargetColumn) -> Values:
        def convert(value: object) -> object:
            if isinstance(value, list | tuple):
                is_nested = any(isinstance(each, list | tuple) for each in value)
                return list(map(convert, value) if is_nested else element.convert(value).values)
            # Text with a currency sign is left for the server to parse.
            return (
                element.convert([value]).values[0]
                if isinstance(value, str) and _BARE_AMOUNT.fullmatch(value)
                else value
            )

        converted: list[object] = []
        try:
            converted.extend(map(convert, values))
        except UnfitValue as error:
            error.index = len(converted)
            raise
        return Values.of(converted)

    def _within_capacity(self, values: Sequence[Any], originals: Sequence[object]) -> Sequence[object]:
        """Return the values, cut or rounded where the column needs it. `originals` are those that the items had."""
        stored, dialect = self._stored, self._dialect
        if self.text_check is not None:
            self.text_check(values)
        elif self.kind is str and stored.length and (self._is_element or dialect.clips_excess_whitespace):
            # The cast to an array type clips every element that is too long.
            capacity.check_length(values, stored.length, any_excess=self._is_element)
        elif self.kind is None:
            return dialect.fit_own_type(values, stored)
        elif self.kind is float:
            capacity.check_float_digits(values, originals, is_single := dialect.is_single_precision(stored))
            if is_single and self.scale is None:
                return capacity.round_ties(values)
        elif self.fraction_digits < 6:
            return capacity.cut_fractions(values, self.fraction_digits, is_key=self.is_key)
        if self.scale is not None and (self.kind is float or self._refuses_fractions or self.is_key):
            for index, (number, original) in enumerate(zip(values, originals, strict=True)):
                if number and (self.kind is Decimal or isinstance(original, str)):
                    capacity.check_places(Decimal(str(number)), self.scale, index)
        return dialect.fit_decimals(values, self.scale) if self.kind is Decimal else values

    def _fit(self, given: Values) -> Values:
        """Convert the values to the column's `kind`."""
        values = given.values
        if str in given.types and not self.custom and python_type_of(self.type) is bytes:
            index = list(map(type, values)).index(str)
            raise self._unfit(f"it holds bytes, and {values[index]!r:.60} is text. Encode it in the processor", index)
        if self.custom or self.kind is None or self.is_native(given):
            return given
        if self.kind in TYPES and given.types <= {str, NoneType}:
            with suppress(ValueError):  # The loop below finds the value at fault.
                return self._from_texts(values)
        converted = []
        for index, value in enumerate(values):
            try:
                converted.append(None if value is None else self._from_any(value))
            except AmbiguousValue as error:
                # This must not be skippable: the values that did parse may have been misread too.
                raise InputError(f"{self._unfit(str(error), index)}.") from None
            except (ValueError, OverflowError) as error:
                raise self._unfit(str(error), index) from None
        return Values.of(converted)

    def _unfit(self, problem: str, index: int) -> UnfitValue:
        return UnfitValue(f"Column {self.column.name!r} of {self.column.table.name!r}: {problem}", index)

    def bind(self, given: Values) -> Values:
        """Return converted values as the driver takes them."""
        if (process := self._processor) is None:
            return given
        bound: list[object] = []
        try:
            bound.extend(map(process, given.values))
        except CONVERSION_ERRORS as error:
            raise self._unfit(f"{type(error).__name__}: {error}", len(bound)) from error
        return Values.of(bound)

    def needs_no_cast(self, bound: Values) -> bool:
        """Whether the database reads these values from their text as it would from an INSERT, which casts them."""
        if self.kind is list:
            return isinstance(self.type.item_type, sa.String) or bound.types == {NoneType}
        if self.kind is None:
            return isinstance(self.type, sa.LargeBinary) or bound.types <= {str, timedelta, NoneType}
        return not self.custom or self.kind is dict or self.is_native(bound)

    def is_native(self, given: Values) -> bool:
        """Whether the values need no conversion."""
        if not given.types <= {self.kind, NoneType}:
            return False
        if self.kind in (datetime, time) and not self.keeps_zone:
            return not any(map(attrgetter("tzinfo"), filter(None, given.values)))
        if self.kind in (float, Decimal) and not self._dialect.stores_nan:
            return all(map(Decimal.is_finite if self.kind is Decimal else math.isfinite, filter(None, given.values)))
        return self.kind is not UUID or bool(self.type.as_uuid)

    def _from_texts(self, texts: Sequence[str | None]) -> Values:
        """The fast path for a column that has only text, as from a CSV file."""
        present = list(filter(None, texts))
        parsed = self._parse_all(present) if present else []
        if self.kind is Decimal:
            self._check_scale(parsed)
        elif self.kind in (datetime, time, UUID) and not self.is_native(Values(parsed, {self.kind})):
            parsed = list(map(self._from_any, parsed))
        types = set(map(type, parsed[:1]))
        if len(present) == len(texts):
            return Values(parsed, types)
        following = iter(parsed)
        return Values([next(following) if text else None for text in texts], types | {NoneType})

    def _from_any(self, value: object) -> object:
        if self.kind is enum.Enum:
            return self._enum_value(value)
        if isinstance(value, enum.Enum):
            value = value.value
        if self.kind is str:
            return as_text(value, self.type.length)
        if isinstance(value, str) and not (self.kind is dict and isinstance(value, JsonString)):
            if not value.strip():
                return None
            value = parse_json(value) if self.kind in (dict, list) else self._parse(value)
            if self.kind is Decimal and isinstance(value, Decimal):
                self._check_scale([value])
        if self.kind is dict:
            return value
        fitted = self._number(value) if self.kind in (bool, int, float, Decimal) else self._other(value)
        if fitted is None:
            raise ValueError(f"the {type(value).__name__} {value!r:.60} does not fit the type {self.type}")
        return fitted

    def _number(self, value: object) -> object:
        """The value as the column's kind of number, or None if it does not fit."""
        if not isinstance(value, Real | Decimal):
            return None
        number = int(value) if isinstance(value, Integral) else value if isinstance(value, Decimal) else float(value)
        if not math.isfinite(number) and (self.kind in (bool, int) or not self._dialect.stores_nan):
            return None
        if self.kind is float:
            return float(number)
        if self.kind is Decimal:
            return Decimal(str(number))
        if number != int(number):
            return None
        # MySQL's BOOLEAN is a small integer, which may hold more than 0 and 1.
        return int(number) if isinstance(self.type, sa.Integer) else {0: False, 1: True}.get(int(number))

    def _other(self, value: object) -> object:
        """The value as the column's date, time, UUID or list, or None if it does not fit."""
        if self.kind is datetime and isinstance(value, date):
            moment = value if isinstance(value, datetime) else datetime.combine(value, time())
            return moment if self.keeps_zone or not moment.tzinfo else self._utc(moment)
        if self.kind is date and isinstance(value, datetime):
            return value.date() if value.time() == time() else None
        if self.kind is time and isinstance(value, timedelta) and self._dialect.stores_durations_as_time:
            return value
        if self.kind is time and isinstance(value, time):
            return value if self.keeps_zone or not value.tzinfo else None
        if self.kind is UUID and isinstance(value, UUID):
            return value if self.type.as_uuid else str(value)
        if self.kind is list and isinstance(value, list | tuple):
            return list(value)
        return value if self.kind is date and isinstance(value, date) else None

    def _utc(self, moment: datetime) -> datetime:
        if self._shifts_utc:
            raise StepError(
                f"Column {self.column.name!r} is a TIMESTAMP and the session is not in UTC, so {moment} would be "
                "shifted. Add init_command=SET time_zone='+00:00' to the database URL's query, URL-encoded."
            )
        return moment.astimezone(UTC).replace(tzinfo=None)

    def _enum_value(self, value: object) -> object:
        names, members = self.type.enums, self.type.enum_class or ()
        if members and isinstance(value, members):
            return value
        spellings = (value.value, value.name) if isinstance(value, enum.Enum) else (value,)
        if found := [each for each in spellings if each in names] or [m for m in members if m.value == value]:
            return found[0]
        if value == "":
            return None
        raise ValueError(f"{value!r:.60} is not one of {', '.join(names)}")

    def _check_scale(self, numbers: Sequence[Decimal]) -> None:
        """Refuse text with too many decimal places. In a column of cents, "1.200" may well mean twelve hundred."""
        if (scale := self.scale) is None:
            return
        if not self._knows_decimal_mark and scale < 3:
            for text in filter(could_be_grouped, map(str, filter(_THREE_PLACES.same_quantum, numbers))):
                raise ambiguous(text)
        factor = 10**scale
        for number in numbers:
            if factor % number.as_integer_ratio()[1]:
                capacity.check_places(number, scale)
