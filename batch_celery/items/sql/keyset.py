"""Gives a SELECT a total order, so that it can be read in pages and go on after any row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors
from sqlalchemy.types import NullType, UserDefinedType

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.sql import repeated_hour
from batch_celery.items.sql.selects import (
    Key,
    as_subquery,
    combines_rows,
    identifying_columns,
    is_entity,
    sources,
    to_key,
)


class Raw(UserDefinedType[Any]):
    """Leaves a value as the driver has it. A key that a type rounded or respelt would no longer find its row."""

    cache_ok = True

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Any:
        is_zoned = dialect.name == "postgresql" and coltype == repeated_hour.POSTGRESQL_TIMESTAMPTZ
        return repeated_hour.with_fixed_offset if is_zoned else None


def raw(expression: Any) -> sa.ColumnElement[Any]:
    return sa.type_coerce(expression, Raw())


def to_stored(value: Any) -> Any:
    """Make a raw key value fit for a checkpoint. The database reads other types, such as inet, back from text."""
    return value if isinstance(value, int | float | str | bytes | Decimal | date | timedelta | None) else str(value)


def stored_key(values: Sequence[Any]) -> list[Any]:
    return list(map(to_stored, values))


def bind_stored(value: Any) -> sa.ColumnElement[Any]:
    # SQLite's driver returns no dates and takes none, but `date_ranges` gives them.
    return sa.literal(value) if type(value) is date else sa.literal(value, Raw())


@dataclass
class Keyset:
    """A statement without its ORDER BY, and the keys that take its place."""

    statement: Any
    keys: list[Key]
    named: int
    """How many of the keys the user named. The others break ties."""
    identity: list[Any]
    """The primary keys that make the keys unique, or none if only the rows can show that."""
    timestamps: set[Any] = field(default_factory=set)
    """MySQL's TIMESTAMP columns, whose values are read as seconds."""

    @classmethod
    def of(cls, statement: Any, key: Sequence[Any]) -> Keyset:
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

    @property
    def names(self) -> list[str]:
        return [f"{key.column}{' desc' if key.descending else ''}" for key in self.keys]

    def find_timestamps(self, connection: sa.Connection, *others: Any) -> None:
        columns = [*(key.column for key in self.keys), *others]
        self.timestamps = repeated_hour.mysql_timestamps(connection, self.statement, columns)

    def exact(self, column: Any) -> sa.ColumnElement[Any]:
        """A column in a form whose values are equal only if the database takes them for equal."""
        return raw(repeated_hour.seconds(column) if column in self.timestamps else column)

    def labels(self) -> list[sa.Label[Any]]:
        return [self.exact(key.column).label(f"batch_key_{place}") for place, key in enumerate(self.keys)]

    def order(self, reverse: bool = False) -> list[Any]:
        return [key.column.desc() if key.descending != reverse else key.column for key in self.keys]

    def select(self, *columns: Any) -> Any:
        """The same rows with other columns."""
        return self.statement.with_only_columns(*columns, maintain_column_froms=True)

    def between(self, dialect: sa.Dialect, after: Any, through: Sequence[Any]) -> sa.ColumnElement[bool]:
        """The condition for the rows after one key, if there is one, up to and including another."""
        condition = self.compare(dialect, through, after=False)
        return condition if after is None else condition & self.compare(dialect, after, after=True)

    def compare(self, dialect: sa.Dialect, values: Sequence[Any], *, after: bool) -> sa.ColumnElement[bool]:
        """The condition for the rows after the one with these values, or else for those up to and including it.

        With values for only the first keys, it is about all the rows that have those.
        """
        keys = self.keys[: len(values)]
        # Version 0.1.0 stored a TIMESTAMP as the clock's time.
        in_seconds = [
            k.column in self.timestamps and isinstance(v, int | Decimal) for k, v in zip(keys, values, strict=True)
        ]
        pairs = [
            (self.exact(key.column) if is_exact else raw(key.column), key.descending != after, value)
            for key, value, is_exact in zip(keys, values, in_seconds, strict=True)
        ]
        bound = [bind_stored(value) for value in values]
        # MariaDB uses no index for a comparison of tuples.
        as_tuple = dialect.name in ("postgresql", "sqlite") and None not in values
        if (len(pairs) == 1 and not in_seconds[0]) or (as_tuple and len({key.descending for key in keys}) == 1):
            left, right = sa.tuple_(*(pair[0] for pair in pairs)), sa.tuple_(*bound)
            if after:
                return left < right if self.keys[0].descending else left > right
            return left >= right if self.keys[0].descending else left <= right
        condition: sa.ColumnElement[bool] = sa.false() if after else sa.true()
        for (column, greater, value), limit in reversed(list(zip(pairs, bound, strict=True))):
            if value is None:  # The empty side of an outer join.
                condition = sa.and_(column.is_(None), condition)
            else:
                condition = sa.or_(column > limit if greater else column < limit, sa.and_(column == limit, condition))
        column, greater, _ = pairs[0]
        if in_seconds[0]:
            return sa.and_(repeated_hour.roughly(keys[0].column, values[0], later=greater), condition)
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
            self._check_identities(connection)
        if not self.identity:
            columns = [self.exact(key.column) if key.column in self.timestamps else key.column for key in self.keys]
            repeated = self.select(*self.labels()).group_by(*columns).having(sa.func.count() > 1)
            if row := connection.execute(repeated.limit(1)).first():
                raise self.not_unique(row)

    def _check_identities(self, connection: sa.Connection) -> None:
        for column in self.timestamps.intersection(self.identity):
            repeated = self.select(raw(column)).where(repeated_hour.is_second_pass(column))
            if row := connection.execute(repeated.limit(1)).first():
                raise InputError(
                    f"The primary key {column} is {row[0]} in a row, a time that the session's zone has twice, so the "
                    "ORM would take that row for another. Select columns instead of objects, or put the session in "
                    "UTC: add init_command=SET time_zone='%2B00:00' to the query of the database's URL."
                )

    def not_unique(self, values: Sequence[Any]) -> InputError:
        return InputError(
            f"The key {', '.join(self.names)} is not unique: several rows have {', '.join(map(str, values))}. "
            "Paging would lose some of them. Add a column to the key that tells them apart."
        )


def check_comparable(connection: sa.Connection, column: Any, rows: Any) -> None:
    """Refuse a column whose values, among the select `rows`, the database sorts one way and compares another."""
    kind, dialect = column.type, connection.dialect
    single = isinstance(kind, sa.REAL) or (isinstance(kind, sa.Float) and not isinstance(kind, sa.Double))
    if dialect.name == "postgresql":
        unfit = isinstance(kind, sa.REAL) or (single and 0 < (kind.precision or 53) <= 24)
    else:
        unfit = dialect.name != "sqlite" and (single or (isinstance(kind, sa.Enum) and kind.native_enum))
    if unfit:
        raise DefinitionError(
            f"{column} cannot be a key: {dialect.name} does not compare {type(kind).__name__} values the way it "
            "sorts them. Use another column, or cast this one to Double or String."
        )
    if dialect.name in ("mysql", "mariadb") and isinstance(kind, sa.String | sa.LargeBinary | NullType):
        longest = connection.exec_driver_sql("SELECT @@max_sort_length DIV 4 - 1").scalar_one()
        may_be_longer = (getattr(kind, "length", None) or longest + 1) > longest
        if may_be_longer and connection.execute(rows.where(sa.func.char_length(column) > longest).limit(1)).first():
            raise InputError(
                f"The key {column} has values of more than {longest} characters, which {dialect.name} sorts by their "
                "start alone, so paging would lose rows. Use another column, or raise the server's max_sort_length."
            )
