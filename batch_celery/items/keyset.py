"""Gives a SELECT a total order, so that it can be read in pages and go on after any row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.sql import operators, visitors
from sqlalchemy.types import UserDefinedType

from batch_celery.errors import DefinitionError, InputError

_AGGREGATES = {"count", "sum", "min", "max", "avg", "aggregate_strings", "group_concat", "total"}


class Raw(UserDefinedType[Any]):
    """Leaves a value as the driver has it. A key that a type rounded or respelt would no longer find its row."""

    cache_ok = True


def raw(expression: Any) -> sa.ColumnElement[Any]:
    return sa.type_coerce(expression, Raw())


def to_stored(value: Any) -> Any:
    """Make a raw key value fit for a checkpoint. The database reads other types, such as inet, back from text."""
    return value if isinstance(value, int | float | str | bytes | Decimal | date | timedelta | None) else str(value)


def bind_stored(value: Any) -> sa.ColumnElement[Any]:
    # SQLite's driver returns no dates and takes none, but `date_ranges` gives them.
    return sa.literal(value) if type(value) is date else sa.literal(value, Raw())


class Key(NamedTuple):
    column: Any
    descending: bool = False


@dataclass
class Keyset:
    """A statement without its ORDER BY, and the keys that take its place."""

    statement: Any
    keys: list[Key]
    named: int
    """How many of the keys the user named. The others break ties."""
    unique: bool
    """Whether the keys are known to be unique without looking at the rows."""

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
        named = [_key(each, statement) for each in key or order]
        if isinstance(statement, sa.Select) and not _combines_rows(statement):
            statement = statement.order_by(None)
            parts = [_identity(each) for each in _froms(statement)]
            identity = [column for part in parts for column in part] if all(parts) else []
        else:
            named = named or [_key(each, statement) for each in getattr(statement, "_group_by_clauses", ())]
            statement, named, identity = *_wrap(statement, named), []
        if not named and not identity:
            raise DefinitionError(
                "SqlReader cannot tell what makes this select's rows unique. Name those columns with key=[...]."
            )
        taken = {each.column for each in named}
        return cls(statement, named + [Key(c) for c in identity if c not in taken], len(named), bool(identity))

    @property
    def names(self) -> list[str]:
        return [f"{key.column}{' desc' if key.descending else ''}" for key in self.keys]

    def labels(self) -> list[sa.Label[Any]]:
        return [raw(key.column).label(f"batch_key_{place}") for place, key in enumerate(self.keys)]

    def order(self, reverse: bool = False) -> list[Any]:
        return [key.column.desc() if key.descending != reverse else key.column for key in self.keys]

    def select(self, *columns: Any) -> Any:
        """The same rows with other columns."""
        return self.statement.with_only_columns(*columns, maintain_column_froms=True)

    def compare(self, dialect: sa.Dialect, values: Sequence[Any], *, after: bool) -> sa.ColumnElement[bool]:
        """The condition for the rows after the one with these values, or else for those up to and including it."""
        pairs = [(raw(k.column), k.descending != after, v) for k, v in zip(self.keys, values, strict=True)]
        bound = [bind_stored(value) for value in values]
        # MariaDB uses no index for a comparison of tuples.
        as_tuple = dialect.name in ("postgresql", "sqlite") and None not in values
        if len(pairs) == 1 or (as_tuple and len({key.descending for key in self.keys}) == 1):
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
        return sa.and_(column >= bound[0] if greater else column <= bound[0], condition)

    def check(self, connection: sa.Connection) -> None:
        """Refuse keys with which paging would lose rows."""
        outer = any(getattr(each, "isouter", False) for f in _froms(self.statement) for each in visitors.iterate(f))
        for place, (column, _) in enumerate(self.keys):
            check_comparable(column, connection.dialect)
            nullable = getattr(column, "nullable", True) or (place < self.named and (outer or not self.unique))
            if nullable and connection.execute(self.select(raw(column)).where(column.is_(None)).limit(1)).first():
                raise InputError(
                    f"The key {column} is NULL in some rows, which cannot be paged through. Filter them out, or "
                    "order by func.coalesce(...)."
                )
        if not self.unique:
            columns = [key.column for key in self.keys]
            repeated = self.select(*self.labels()).group_by(*columns).having(sa.func.count() > 1)
            if row := connection.execute(repeated.limit(1)).first():
                raise self.not_unique(row)

    def not_unique(self, values: Sequence[Any]) -> InputError:
        return InputError(
            f"The key {', '.join(self.names)} is not unique: several rows have {', '.join(map(str, values))}. "
            "Paging would lose some of them. Add a column to the key that tells them apart."
        )


def check_comparable(column: Any, dialect: sa.Dialect) -> None:
    kind = column.type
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


def _key(given: Any, statement: Any) -> Key:
    descending = False
    while True:
        given = given.__clause_element__() if not isinstance(given, sa.ClauseElement | str) else given
        if isinstance(given, str):
            if given not in statement.selected_columns:
                names = ", ".join(statement.selected_columns.keys())
                raise DefinitionError(f"The key {given!r} is not among the selected columns: {names}.")
            given = statement.selected_columns[given]
        elif (
            isinstance(given, sa.UnaryExpression) and given.modifier and operators.is_ordering_modifier(given.modifier)
        ):
            descending, given = descending or given.modifier is operators.desc_op, given.element
        elif given.__visit_name__ in ("label_reference", "textual_label_reference"):
            given = given.element
        elif isinstance(given, sa.ColumnElement):
            return Key(given, descending)
        else:
            raise DefinitionError(f"SqlReader cannot page by {str(given)!r}. Order by columns, not by SQL text.")


def _walk(element: Any) -> Iterator[Any]:
    """The parts of an expression, without those of its subqueries."""
    yield element
    if not isinstance(element, sa.ScalarSelect | sa.ColumnClause | sa.SelectBase):
        for child in element.get_children():
            yield from _walk(child)


def _combines_rows(statement: Any) -> bool:
    """Whether a row of the result depends on other rows, so that one more WHERE would change its values."""
    parts = (part for column in statement.selected_columns for part in _walk(column))
    return bool(statement._distinct or statement._group_by_clauses) or any(
        isinstance(part, sa.Over) or (isinstance(part, sa.Function) and part.name.lower() in _AGGREGATES)
        for part in parts
    )


def _wrap(statement: Any, keys: list[Key]) -> tuple[Any, list[Key]]:
    if any(is_entity(each) for each in getattr(statement, "column_descriptions", ())):
        raise DefinitionError(
            "SqlReader cannot page ORM objects from a select with DISTINCT, GROUP BY or a window function. "
            "Select columns instead, or filter the objects with in_() or exists()."
        )
    inner, selected, outer_keys = statement.subquery(), list(statement.selected_columns), []
    for column, descending in keys:
        same = (p for p, c in enumerate(selected) if c.compare(column) or c.shares_lineage(column))
        if (place := next(same, None)) is None:
            raise DefinitionError(f"The key {column} must be among the columns that are selected.")
        outer_keys.append(Key(inner.c[place], descending))
    return sa.select(inner), outer_keys


def is_entity(description: dict[str, Any]) -> bool:
    return description.get("entity") is not None and isinstance(description["type"], type)


def _froms(statement: Any) -> Sequence[Any]:
    """The tables and joins, without those that the ORM adds for eager loading."""
    froms: Sequence[Any] = statement.with_only_columns(sa.null(), maintain_column_froms=True).get_final_froms()
    return froms


def source_columns(statement: Any) -> list[Any]:
    return [column for each in _froms(statement) for column in each.columns]


def _identity(source: Any) -> list[Any]:
    """The columns that tell the rows of a table or join apart, or none if that is not known."""
    if isinstance(source, sa.FromGrouping):
        return _identity(source.element)
    if not isinstance(source, sa.Join):
        table = source.element if isinstance(source, sa.Alias) else source
        return list(source.primary_key) if isinstance(table, sa.Table) else []
    if source.full:
        return []
    left, right = _identity(source.left), _identity(source.right)
    # A side that is looked up by its whole key adds no rows, and leaving it out lets the other's index do the sort.
    if right and set(right) <= _looked_up(source, source.left):
        return left
    if left and not source.isouter and set(left) <= _looked_up(source, source.right):
        return right
    return left + right if left and right else []


def _looked_up(join: Any, by: Any) -> set[Any]:
    on = join.onclause
    terms = on.clauses if getattr(on, "operator", None) is operators.and_ else [on]
    pairs = [(t.left, t.right) for t in terms if isinstance(t, sa.BinaryExpression) and t.operator is operators.eq]
    known = set(by.columns)
    return {one for pair in pairs for one, other in (pair, pair[::-1]) if other in known}
