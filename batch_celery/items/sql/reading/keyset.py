"""Gives a SELECT a total order, so that it can be read in pages and go on after any row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors
from sqlalchemy.types import UserDefinedType

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.sql.aliases import Condition, Expression, Select
from batch_celery.items.sql.dialects import TableDialect, table_dialect
from batch_celery.items.sql.dialects.mysql import repeated_hour
from batch_celery.items.sql.reading.selects import (
    Key,
    as_subquery,
    bare,
    combines_rows,
    field_name,
    identifying_columns,
    is_entity,
    source_columns,
    sources,
    to_key,
)
from batch_celery.items.sql.reading.stored import StoredKey, StoredValue


class Raw(UserDefinedType[object]):
    """A type that converts nothing. If a column's own type rounded or reformatted a key, it would not find its row."""

    cache_ok = True

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[object], object] | None:
        return table_dialect(dialect).key_processor(coltype)


def raw(expression: Expression) -> Expression:
    return sa.type_coerce(expression, Raw())


def bind_stored(value: StoredValue) -> Expression:
    """A stored value as a parameter of a statement."""
    # `date_ranges` stores dates. SQLite's driver does not take them, so SQLAlchemy's Date type must convert them.
    return sa.literal(value) if type(value) is date else sa.literal(value, Raw())


@dataclass
class Keyset:
    """A statement without its ORDER BY, and the keys that take its place."""

    statement: Select
    keys: list[Key]
    named: int
    """How many of the keys the user named. The others break ties."""
    identity: list[Expression]
    """The primary key columns that make the keys unique. If there are none, `check` looks for duplicates."""
    timestamps: set[Expression] = field(default_factory=set)
    """The columns that the database returns as local time. They are read as seconds since 1970 instead."""

    @classmethod
    def of(cls, statement: object, key: Sequence[object]) -> Keyset:
        if not isinstance(statement, sa.SelectBase):
            raise DefinitionError(
                f"SqlReader needs a SQLAlchemy select, not {statement!r:.80}. For SQL text, use "
                "text(...).columns(column('id'), ...) with key='id'."
            )
        if getattr(statement, "_has_row_limiting_clause", False):
            raise DefinitionError("SqlReader pages the select itself. Remove its LIMIT and OFFSET.")
        order = getattr(statement, "_order_by_clauses", ())
        if key and order:
            raise DefinitionError("SqlReader's key sets the order. Give either key or ORDER BY, not both.")
        named = [to_key(each, statement) for each in key or order]
        if isinstance(statement, sa.Select) and not combines_rows(statement):
            statement = statement.order_by(None)
            parts = [identifying_columns(each) for each in sources(statement)]
            identity = [column for part in parts for column in part] if all(parts) else []
        else:
            named = named or [to_key(each, statement) for each in getattr(statement, "_group_by_clauses", ())]
            statement, named, identity = *as_subquery(statement, named), []
        if not named and not identity:
            raise DefinitionError(
                "SqlReader cannot tell what makes this select's rows unique. Name those columns with key=[...]."
            )
        taken = {each.column for each in named}
        return cls(statement, named + [Key(c) for c in identity if c not in taken], len(named), identity)

    def column_named(self, name: str) -> Expression | None:
        """The column behind one of an item's fields."""
        columns = [*source_columns(self.statement), *map(bare, self.statement.selected_columns)]
        return next((column for column in columns if field_name(self.statement, column) == name), None)

    def led_by(self, fields: Sequence[str]) -> Keyset:
        """The same rows, ordered by these fields first."""
        leading = [column for name in fields if (column := self.column_named(name)) is not None]
        first = [key for key in self.keys if any(bare(key.column).compare(bare(each)) for each in leading)]
        first += [Key(each) for each in leading if not any(bare(key.column).compare(bare(each)) for key in first)]
        rest = [(place, key) for place, key in enumerate(self.keys) if not any(key is each for each in first)]
        named = len(first) + sum(place < self.named for place, _ in rest)
        return replace(self, keys=first + [key for _, key in rest], named=named)

    @property
    def names(self) -> list[str]:
        return [f"{key.column}{' desc' if key.descending else ''}" for key in self.keys]

    def find_timestamps(self, connection: sa.Connection, *others: Expression) -> None:
        columns = [*(key.column for key in self.keys), *others]
        self.timestamps = table_dialect(connection).local_time_columns(connection, self.statement, columns)

    def exact(self, column: Expression) -> Expression:
        """The column in a form whose values are equal in Python only if they are equal in the database."""
        return raw(repeated_hour.seconds(column) if column in self.timestamps else column)

    def labels(self) -> list[sa.Label[Any]]:
        return [self.exact(key.column).label(f"batch_key_{place}") for place, key in enumerate(self.keys)]

    def order(self, reverse: bool = False) -> list[Expression]:
        return [key.column.desc() if key.descending != reverse else key.column for key in self.keys]

    def select(self, *columns: Expression) -> Select:
        """The same rows with other columns."""
        return self.statement.with_only_columns(*columns, maintain_column_froms=True)

    def between(self, dialect: TableDialect, after: StoredKey | None, through: StoredKey) -> Condition:
        """The condition for the rows after one key, if there is one, up to and including another."""
        condition = self.compare(dialect, through, after=False)
        return condition if after is None else condition & self.compare(dialect, after, after=True)

    def among(self, columns: Sequence[Expression], rows: Sequence[tuple[Any, ...]]) -> Iterator[Condition]:
        """The conditions for the rows that have these `exact` values of the columns."""
        yield sa.tuple_(*map(self.exact, columns)).in_(rows)
        if self.timestamps.isdisjoint(columns):
            return
        # No index serves a comparison of seconds, so add conditions that one can serve.
        for column, values in zip(columns, zip(*rows, strict=True), strict=True):
            if column not in self.timestamps:
                yield raw(column).in_(list(set(values)))
            elif None not in values:
                yield repeated_hour.index_bound(column, min(values), later=True)
                yield repeated_hour.index_bound(column, max(values), later=False)

    def compare(self, dialect: TableDialect, values: StoredKey, *, after: bool) -> Condition:
        """The condition for the rows after the one with these values, or else for those up to and including it.

        If there are fewer values than keys, only the first keys are compared.
        """
        keys = self.keys[: len(values)]
        # Version 0.1.0 stored such a column as local time. A value that is no number is compared as that.
        in_seconds = [
            k.column in self.timestamps and isinstance(v, int | Decimal) for k, v in zip(keys, values, strict=True)
        ]
        pairs = [
            (self.exact(key.column) if is_exact else raw(key.column), key.descending != after, value)
            for key, value, is_exact in zip(keys, values, in_seconds, strict=True)
        ]
        bound = [bind_stored(value) for value in values]
        as_tuple = dialect.indexes_tuple_comparisons and None not in values
        if (len(pairs) == 1 and not in_seconds[0]) or (as_tuple and len({key.descending for key in keys}) == 1):
            left, right = sa.tuple_(*(pair[0] for pair in pairs)), sa.tuple_(*bound)
            if after:
                return left < right if self.keys[0].descending else left > right
            return left >= right if self.keys[0].descending else left <= right
        # Without tuples: a > 1 OR (a = 1 AND b > 2), built from the last key to the first.
        condition: Condition = sa.false() if after else sa.true()
        for (column, greater, value), limit in reversed(list(zip(pairs, bound, strict=True))):
            if value is None:  # The empty side of an outer join.
                condition = sa.and_(column.is_(None), condition)
            else:
                condition = sa.or_(column > limit if greater else column < limit, sa.and_(column == limit, condition))
        # A bound on the first key changes no result, but it lets the database use an index.
        column, greater, _ = pairs[0]
        if in_seconds[0]:
            assert isinstance(values[0], int | Decimal)
            return sa.and_(repeated_hour.index_bound(keys[0].column, values[0], later=greater), condition)
        return sa.and_(column >= bound[0] if greater else column <= bound[0], condition)

    def check(self, connection: sa.Connection) -> None:
        """Refuse keys with which paging would lose rows."""
        outer = any(getattr(each, "isouter", False) for f in sources(self.statement) for each in visitors.iterate(f))
        for place, (column, _) in enumerate(self.keys):
            check_comparable(connection, column, self.select(raw(column)))
            nullable = getattr(column, "nullable", True) or (place < self.named and (outer or not self.identity))
            if nullable and connection.execute(self.select(raw(column)).where(column.is_(None)).limit(1)).first():
                raise InputError(
                    f"The key {column} is NULL in some rows, which cannot be paged through. Filter them out, or "
                    "order by func.coalesce(...)."
                )
        if any(map(is_entity, self.statement.column_descriptions)):
            self._check_primary_key_times(connection)
        if not self.identity:
            columns = [self.exact(key.column) if key.column in self.timestamps else key.column for key in self.keys]
            repeated = self.select(*self.labels()).group_by(*columns).having(sa.func.count() > 1)
            if row := connection.execute(repeated.limit(1)).first():
                raise self.not_unique(row)

    def _check_primary_key_times(self, connection: sa.Connection) -> None:
        """The ORM tells objects apart by their primary keys, which it reads as local time."""
        for column in self.timestamps.intersection(self.identity):
            repeated = self.select(raw(column)).where(repeated_hour.is_second_occurrence(column))
            if row := connection.execute(repeated.limit(1)).first():
                raise InputError(
                    f"The primary key {column} is {row[0]} in a row, a time that the session's zone has twice, so the "
                    "ORM would take that row for another. Select columns instead of objects, or put the session in "
                    "UTC: add init_command=SET time_zone='%2B00:00' to the query of the database's URL."
                )

    def not_unique(self, values: Sequence[object]) -> InputError:
        return InputError(
            f"The key {', '.join(self.names)} is not unique: several rows have {', '.join(map(str, values))}. "
            "Paging would lose some of them. Add a column to the key that tells them apart."
        )


def check_comparable(connection: sa.Connection, column: Expression, rows: Select) -> None:
    """Refuse a column if the database sorts its values in `rows` differently from how it compares them."""
    dialect, database = table_dialect(connection), connection.dialect.name
    if not dialect.sorts_as_it_compares(column.type):
        raise DefinitionError(
            f"{column} cannot be a key: {database} does not compare {type(column.type).__name__} values the way it "
            "sorts them. Use another column, or cast this one to Double or String."
        )
    longest = dialect.sorted_length(connection, column.type)
    if longest is not None and connection.execute(rows.where(sa.func.char_length(column) > longest).limit(1)).first():
        raise InputError(
            f"The key {column} has values of more than {longest} characters, which {database} sorts by their "
            "start alone, so paging would lose rows. Use another column, or raise the server's max_sort_length."
        )
