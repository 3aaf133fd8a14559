"""Reads pages by column, where the database can do that. Arrow then parses the values, and Python sees none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from pyarrow import types

from batch_celery.items.sql.aliases import Expression, Select, SqlType
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.dialects.joined_columns import ColumnFetcher, JoinedColumn
from batch_celery.items.sql.reading.keyset import Keyset
from batch_celery.items.sql.reading.page_ends import PAGE_BYTES
from batch_celery.items.sql.reading.selects import bare
from batch_celery.items.sql.reading.stored import StoredKey

_FIRST_ROWS, _FEWEST_ROWS = 2000, 200
_SLACK = 4
"""A page may be this many times `PAGE_BYTES` if its rows are longer than those of the page before."""
_MOST_DIGITS = {128: 38, 256: 76}


class Tracked(Sequence[Any]):
    """The tracking values of rows, as the driver would give them. They are made only when asked for."""

    def __init__(self, columns: pa.RecordBatch, kinds: Sequence[type | None]) -> None:
        self._columns, self._kinds = columns, kinds

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Tracked(self._columns[index], self._kinds)
        return next(iter(Tracked(self._columns.slice(range(len(self))[index], 1), self._kinds)))

    def __iter__(self) -> Iterator[Sequence[object]]:
        columns = (
            [value and UUID(value) for value in column.to_pylist()] if kind is UUID else column.to_pylist()
            for column, kind in zip(self._columns.columns, self._kinds, strict=True)
        )
        return zip(*columns, strict=True)


class Page(NamedTuple):
    rows: pa.RecordBatch
    tracked: Sequence[Sequence[object]]
    """For each row, the values that `MovedRows` watches and then its key."""
    faults: dict[int, str]
    """Why the rows at these indexes cannot be read."""
    is_last: bool


class ColumnPages:
    @classmethod
    def find(
        cls, connection: sa.Connection, keyset: Keyset, extra: Sequence[Expression], schema: pa.Schema
    ) -> ColumnPages | None:
        """None if the database, or the type of a column, needs the pages to be read as rows."""
        columns: list[Expression] = list(keyset.statement.selected_columns)
        places = []
        # A tracking label wraps its column in a type that converts nothing.
        for label in [*extra, *keyset.labels()]:
            column = bare(label).clause
            same = (place for place, each in enumerate(columns) if bare(each).compare(bare(column)))
            places.append(next(same, len(columns)))
            columns += [column] if places[-1] == len(columns) else []
        rows = keyset.select(*(column.label(f"batch_column_{place}") for place, column in enumerate(columns)))
        if (fetcher := table_dialect(connection).column_fetcher(connection, rows)) is None:
            return None
        natural = list(map(_natural_type, fetcher.kinds, fetcher.zoned))
        kinds = [*schema.types, *natural[len(schema) :]]
        can_parse = all(
            _converts_nothing(column.type, connection.dialect) and _can_parse(kind, own, wanted)
            for column, kind, own, wanted in zip(columns, fetcher.kinds, natural, kinds, strict=True)
        )
        # Equal numbers with a fraction can be spelled differently, so a repeated key would go unnoticed.
        can_track = all(kinds[place] == natural[place] != pa.float64() for place in places)
        return cls(keyset, rows, fetcher, schema, kinds, places) if can_parse and can_track else None

    def __init__(
        self,
        keyset: Keyset,
        rows: Select,
        fetcher: ColumnFetcher,
        schema: pa.Schema,
        kinds: Sequence[pa.DataType],
        tracked_places: Sequence[int],
    ) -> None:
        self._keyset, self._rows, self._fetcher = keyset, rows.order_by(*keyset.order()), fetcher
        self._schema, self._kinds, self._tracked_places = schema, kinds, tracked_places
        self._text_count = max(1, list(fetcher.kinds).count(str))
        self._fitting = _FIRST_ROWS
        """How many rows are expected to fit into `PAGE_BYTES`."""

    def fetch(self, connection: sa.Connection, after: StoredKey | None, through: StoredKey, most: int) -> Page | None:
        """None if these rows must be read one by one: one of them is very long, is odd, or has a repeated key."""
        size = min(most, self._fitting)
        unread = self._rows.where(self._keyset.between(table_dialect(connection), after, through))
        # One more row shows whether the next page would begin with the same key that this one ends with.
        longest = _SLACK * PAGE_BYTES // (size * self._text_count)
        count, joined = self._fetcher.fetch(connection, unread.limit(size + 1), longest)
        try:
            arrays = [_parsed(column, count, kind) for column, kind in zip(joined, self._kinds, strict=True)]
        except pa.ArrowInvalid:
            self._fitting = max(_FEWEST_ROWS, size // _SLACK)
            return None
        tracked = [arrays[place] for place in self._tracked_places]
        if _has_repeats(tracked[-len(self._keyset.keys) :]):
            return None
        widest = max((_longest(array) for array in arrays if types.is_string(array.type)), default=0)
        row_bytes = max(1, widest * self._text_count, sum(array.nbytes for array in arrays) // max(1, count))
        self._fitting = max(_FEWEST_ROWS, PAGE_BYTES // row_bytes)
        rows = pa.RecordBatch.from_arrays(arrays[: len(self._schema)], schema=self._schema)
        keys = pa.RecordBatch.from_arrays(tracked, names=list(map(str, range(len(tracked)))))
        kinds = [self._fetcher.kinds[place] for place in self._tracked_places]
        return Page(rows[:size], Tracked(keys[:size], kinds), {}, count <= size)


def _natural_type(kind: type | None, is_zoned: bool) -> pa.DataType | None:
    """The Arrow type that holds every value of the class. Decimals have none."""
    plain = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), date: pa.date32()}
    others = {str: pa.string(), UUID: pa.string(), datetime: pa.timestamp("us", "UTC" if is_zoned else None)}
    return None if kind is None else (plain | others).get(kind)


def _can_parse(kind: type | None, natural: pa.DataType | None, wanted: pa.DataType | None) -> bool:
    if wanted is None:
        return False
    if kind in (int, Decimal):
        return bool(types.is_decimal(wanted) or wanted in (pa.int64(), pa.float64()))
    return bool(wanted == natural)


def _converts_nothing(sql_type: SqlType, dialect: sa.Dialect) -> bool:
    """Whether SQLAlchemy leaves the driver's values as they are, apart from their class."""
    used = sql_type.dialect_impl(dialect)
    if isinstance(used, sa.TypeDecorator | sa.JSON) or getattr(used, "enum_class", None):
        return False
    if isinstance(used, sa.Uuid) and not used.native_uuid:  # It is stored without its hyphens.
        return False
    return type(sql_type).__module__.startswith("sqlalchemy.")


def _parsed(column: JoinedColumn, count: int, kind: pa.DataType) -> pa.Array:
    """Raises `ArrowInvalid` unless the result is sure to be right."""
    if not count:
        return pa.array([], kind)
    texts = pc.split_pattern(pa.array([column.text], pa.string()), column.separator).values
    if column.null in column.text:
        texts = pc.if_else(pc.equal(texts, column.null), pa.scalar(None, pa.string()), texts)
    if len(texts) != count or column.nulls not in (None, texts.null_count):
        raise pa.ArrowInvalid("A value was left out, or holds a mark.")
    if types.is_decimal(kind) and _longest(texts) + max(kind.scale, 0) > _MOST_DIGITS[kind.bit_width]:
        raise pa.ArrowInvalid("A long decimal could wrap around.")
    return texts.cast(kind)


def _longest(texts: pa.Array) -> int:
    return int(pc.max(pc.binary_length(texts)).as_py() or 0)


def _has_repeats(keys: Sequence[pa.Array]) -> bool:
    """Whether two rows in a row may have the same key."""
    same = reduce(pc.and_kleene, (pc.equal(key[1:], key[:-1]) for key in keys))
    return bool(same.null_count or same.true_count)
