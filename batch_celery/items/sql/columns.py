"""Fits values to a table's column, a whole chunk at a time, so that every database stores the same thing."""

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
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql

from batch_celery.db.rejections import CONVERSION_ERRORS
from batch_celery.errors import InputError, StepError
from batch_celery.items.numbers import ambiguous, could_be_grouped
from batch_celery.items.sql import capacity
from batch_celery.items.sql.capacity import UnfitValue as UnfitValue
from batch_celery.items.sql.kinds import as_text, kind_of, parse_json
from batch_celery.items.values import TYPES, AmbiguousValue, Formats, column_parser, parser


class Values(NamedTuple):
    """One column of a chunk, with the types that occur in it."""

    values: Sequence[Any]
    types: set[type]

    @classmethod
    def of(cls, values: Sequence[Any]) -> Values:
        return cls(values, set(map(type, values)))


# MySQL reads what is given for a TIMESTAMP in the session's zone. Winter and summer are both tried.
_SESSION_IS_UTC = "SELECT UNIX_TIMESTAMP('2020-01-01') = 1577836800 AND UNIX_TIMESTAMP('2020-07-01') = 1593561600"
_KEEPS_ZERO = "SELECT FIND_IN_SET('NO_AUTO_VALUE_ON_ZERO', @@sql_mode)"
_THREE_PLACES = Decimal("0.001")
_BARE_AMOUNT = re.compile(r"[-+\d.,\s]*")


class TargetColumn:
    """A column that is written to. `kind` is the Python type that it stores, or None if that is not known.

    `stored` is its type in the database. The size and zone of that count, whatever a declared `Table` says.
    """

    def __init__(
        self,
        column: sa.Column[Any],
        stored: Any,
        connection: sa.Connection,
        formats: Formats,
        *,
        is_element: bool = False,
    ) -> None:
        self.column = column
        self.is_key = False
        """An upsert goes by this column, so rounding could make two keys equal."""
        self.most_bytes: int | None = None
        """The size of a text type that PostgreSQL clips without an error."""
        self.has_numeric_affinity = False
        """SQLite turns the text in this column into numbers where it can."""
        dialect = connection.dialect
        self._dialect = dialect.name
        self._postgres, self._mysql = dialect.name == "postgresql", dialect.name in ("mysql", "mariadb")
        self._processor = column.type.dialect_impl(dialect).bind_processor(dialect)
        self.custom = isinstance(column.type, sa.TypeDecorator) and not isinstance(column.type, sa.Interval)
        self.type: Any = column.type.dialect_impl(dialect) if self.custom else column.type
        while hasattr(self.type, "data_type") or (self.custom and isinstance(self.type, sa.TypeDecorator)):
            self.type = self.type.impl_instance if isinstance(self.type, sa.TypeDecorator) else self.type.data_type
        self.kind = kind_of(self.type)
        if self.kind is date and self._processor and not self.custom:
            self._processor = lru_cache(1 << 14)(self._processor)  # Dates repeat, and are slow to format.
        self._stored = stored = stored if stored is not None and kind_of(stored) is self.kind else self.type
        self.scale: int | None = getattr(stored, "scale", None)
        if self.kind is Decimal and self.scale is None and dialect.name != "sqlite":
            self.scale = self.type.scale if stored.precision is None else 0
        # Nobody asked for whole numbers if the `Table` says otherwise, or if MySQL made DECIMAL(10, 0) of a plain one.
        self.refuses_fractions = (
            self.kind is Decimal
            and self.scale == 0
            and (self.type.scale != 0 or (self._mysql and stored.precision == 10))
        )
        self.fraction_digits = capacity.fraction_digits(stored, dialect.name) if self.kind in (datetime, time) else 6
        self._knows_mark = formats.decimal is not None
        is_serial = self._mysql and column is column.table.autoincrement_column
        self._replaces_zero = is_serial and not connection.scalar(sa.text(_KEEPS_ZERO))
        self.keeps_zone = self._postgres and getattr(stored, "timezone", False)
        zoned = self._mysql and isinstance(stored, sa.TIMESTAMP)
        self._takes_utc = not zoned or connection.exec_driver_sql(_SESSION_IS_UTC).scalar()
        if self.kind is not None and self.kind in TYPES:
            self._parse, self._parse_all = parser(self.kind, formats), column_parser(self.kind, formats)
        self._is_element = is_element
        # PostgreSQL would read the text in an array or an amount of money by its own rules, and round it.
        self._part: TargetColumn | None = None
        part = sa.Numeric(scale=2) if isinstance(stored, postgresql.MONEY) else getattr(stored, "item_type", None)
        if not self.custom and kind_of(part) in TYPES:
            named_alike = sa.Table(column.table.name, sa.MetaData(), sa.Column(column.name, part)).c[0]
            self._part = TargetColumn(named_alike, part, connection, formats, is_element=True)

    def convert(self, values: Sequence[Any]) -> Values:
        """Return the values as the column's SQLAlchemy type takes them, or raise `UnfitValue`."""
        fitted = self._fit(Values.of(values))
        if self._replaces_zero and 0 in fitted.values:
            problem = "MySQL would replace 0 with a generated id. Add NO_AUTO_VALUE_ON_ZERO to its sql_mode"
            raise self._unfit(problem, fitted.values.index(0))
        if self._part is not None:
            return self._convert_parts(fitted.values, self._part)
        try:
            return fitted if self.custom else Values(self._within_capacity(fitted.values, values), fitted.types)
        except UnfitValue as error:
            raise self._unfit(str(error), error.index) from None

    def _convert_parts(self, values: Sequence[Any], part: TargetColumn) -> Values:
        def convert(value: Any) -> Any:
            if isinstance(value, list | tuple):
                is_nested = any(isinstance(each, list | tuple) for each in value)
                return list(map(convert, value) if is_nested else part.convert(value).values)
            # Text with a currency sign is in the server's own format.
            return (
                part.convert([value]).values[0] if isinstance(value, str) and _BARE_AMOUNT.fullmatch(value) else value
            )

        converted: list[Any] = []
        try:
            converted.extend(map(convert, values))
        except UnfitValue as error:
            error.index = len(converted)
            raise
        return Values.of(converted)

    def _within_capacity(self, values: Sequence[Any], originals: Sequence[Any]) -> Sequence[Any]:
        stored = self._stored
        if self.most_bytes:
            capacity.check_bytes(values, self.most_bytes)
        elif self.has_numeric_affinity:
            capacity.check_stays_text(values)
        elif self.kind is str and stored.length and (self._is_element or self._mysql):
            capacity.check_length(values, stored.length, any_excess=self._is_element)
        elif isinstance(stored, postgresql.INTERVAL) and stored.fields:
            capacity.check_interval(values, stored.fields)
        elif isinstance(stored, postgresql.BIT | mysql.BIT):
            capacity.check_bits(values, stored)
        elif self.kind is float:
            capacity.check_float_digits(values, originals, capacity.is_single(stored, self._dialect))
        elif self.fraction_digits < 6:
            return capacity.cut_fractions(values, self.fraction_digits, is_key=self.is_key)
        if self.scale is not None and (self.kind is float or self.refuses_fractions or self.is_key):
            for index, (number, original) in enumerate(zip(values, originals, strict=True)):
                if number and (self.kind is Decimal or isinstance(original, str)):
                    capacity.check_places(Decimal(str(number)), self.scale, index)
        if self.kind is Decimal and self._dialect == "sqlite":
            return capacity.fit_for_sqlite(values, self.scale)
        return values

    def _fit(self, given: Values) -> Values:
        values = given.values
        if str in given.types and not self.custom and self.type.python_type is bytes:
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
                # Skipping it would hide that the values which did parse may have been misread.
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
        bound: list[Any] = []
        try:
            bound.extend(map(process, given.values))
        except CONVERSION_ERRORS as error:
            raise self._unfit(f"{type(error).__name__}: {error}", len(bound)) from error
        return Values.of(bound)

    def is_native(self, given: Values) -> bool:
        """Whether every database stores these values just as they are."""
        if not given.types <= {self.kind, NoneType}:
            return False
        if self.kind in (datetime, time) and not self.keeps_zone:
            return not any(map(attrgetter("tzinfo"), filter(None, given.values)))
        if self.kind in (float, Decimal) and not self._postgres:
            return all(map(Decimal.is_finite if self.kind is Decimal else math.isfinite, filter(None, given.values)))
        return self.kind is not UUID or bool(self.type.as_uuid)

    def _from_texts(self, texts: Sequence[Any]) -> Values:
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

    def _from_any(self, value: Any) -> Any:
        if self.kind is enum.Enum:
            return self._member(value)
        if isinstance(value, enum.Enum):
            value = value.value
        if self.kind is str:
            return as_text(value, self.type.length)
        if isinstance(value, str):
            if not value.strip():
                return None
            value = parse_json(value) if self.kind in (dict, list) else self._parse(value)
            if self.kind is Decimal:
                self._check_scale([value])
        if self.kind is dict:
            return value
        fitted = self._number(value) if self.kind in (bool, int, float, Decimal) else self._other(value)
        if fitted is None:
            raise ValueError(f"the {type(value).__name__} {value!r:.60} does not fit the type {self.type}")
        return fitted

    def _number(self, value: Any) -> Any:
        if not isinstance(value, Real | Decimal):
            return None
        number = int(value) if isinstance(value, Integral) else value if isinstance(value, Decimal) else float(value)
        if not math.isfinite(number) and (self.kind in (bool, int) or not self._postgres):
            return None
        if self.kind is float:
            return float(number)
        if self.kind is Decimal:
            return Decimal(str(number))
        if number != int(number):
            return None
        # MySQL's BOOLEAN is a small integer, which may hold more than 0 and 1.
        return int(number) if isinstance(self.type, sa.Integer) else {0: False, 1: True}.get(int(number))

    def _other(self, value: Any) -> Any:
        if self.kind is datetime and isinstance(value, date):
            moment = value if isinstance(value, datetime) else datetime.combine(value, time())
            return moment if self.keeps_zone or not moment.tzinfo else self._utc(moment)
        if self.kind is date and isinstance(value, datetime):
            return value.date() if value.time() == time() else None
        if self.kind is time and isinstance(value, timedelta) and self._mysql:
            return value
        if self.kind is time and isinstance(value, time):
            return value if self.keeps_zone or not value.tzinfo else None
        if self.kind is UUID and isinstance(value, UUID):
            return value if self.type.as_uuid else str(value)
        if self.kind is list and isinstance(value, list | tuple):
            return list(value)
        return value if self.kind is date and isinstance(value, date) else None

    def _utc(self, moment: datetime) -> datetime:
        if not self._takes_utc:
            raise StepError(
                f"Column {self.column.name!r} is a TIMESTAMP and the session is not in UTC, so {moment} would be "
                "shifted. Add init_command=SET time_zone='+00:00' to the database URL's query, URL-encoded."
            )
        return moment.astimezone(UTC).replace(tzinfo=None)

    def _member(self, value: Any) -> Any:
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
        """Text is not rounded. For a column of cents, "1.200" may well mean twelve hundred."""
        if (scale := self.scale) is None:
            return
        if not self._knows_mark and scale < 3:
            for text in filter(could_be_grouped, map(str, filter(_THREE_PLACES.same_quantum, numbers))):
                raise ambiguous(text)
        factor = 10**scale
        for number in numbers:
            if factor % number.as_integer_ratio()[1]:
                capacity.check_places(number, scale)
