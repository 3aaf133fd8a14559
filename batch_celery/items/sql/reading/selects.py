"""Takes a SQLAlchemy select apart: its sort keys, its tables, and what makes its rows unique."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.sql import operators

from batch_celery.errors import DefinitionError
from batch_celery.items.sql.aliases import Expression, Select

_AGGREGATES = {"count", "sum", "min", "max", "avg", "aggregate_strings", "group_concat", "total"}


class Key(NamedTuple):
    """One column of a sort order."""

    column: Expression
    descending: bool = False


def to_key(given: Any, statement: sa.SelectBase) -> Key:
    """Make a key of a name, a column, an ORM attribute or a term of an ORDER BY."""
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


def _walk(element: sa.ClauseElement) -> Iterator[sa.ClauseElement]:
    """The parts of an expression, without those of its subqueries."""
    yield element
    if not isinstance(element, sa.ScalarSelect | sa.ColumnClause | sa.SelectBase):
        for child in element.get_children():
            yield from _walk(child)


def combines_rows(statement: Select) -> bool:
    """Whether a row of the result depends on other rows, so that one more WHERE would change its values."""
    parts = (part for column in statement.selected_columns for part in _walk(column))
    return bool(statement._distinct or statement._group_by_clauses) or any(
        isinstance(part, sa.Over) or (isinstance(part, sa.Function) and part.name.lower() in _AGGREGATES)
        for part in parts
    )


def as_subquery(statement: sa.SelectBase, keys: list[Key]) -> tuple[Select, list[Key]]:
    """Wrap the statement, so that a page's WHERE filters its results. Returns the outer select and its keys."""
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
    """Whether one of a select's `column_descriptions` is a whole ORM class."""
    return description.get("entity") is not None and isinstance(description["type"], type)


def field_name(statement: Select, column: Expression) -> str:
    """What an item calls a column's value, or "" if it has no such field."""
    described = statement.column_descriptions
    if len(described) == 1 and is_entity(described[0]):
        entity = described[0]["entity"]
        fields = {each.key: getattr(entity, each.key) for each in sa.inspect(entity).mapper.column_attrs}
    else:
        fields = {each["name"]: each["expr"] for each in described if not is_entity(each)}
    return next((name for name, field in fields.items() if name and bare(field).compare(bare(column))), "")


def bare(column: Any) -> Expression:
    """An expression without its labels and the ORM's annotations."""
    column = column.__clause_element__() if hasattr(column, "__clause_element__") else column
    return bare(column.element) if isinstance(column, sa.Label) else column._deannotate()


def sources(statement: Select) -> Sequence[sa.FromClause]:
    """The tables and joins, without those that the ORM adds for eager loading."""
    return statement.with_only_columns(sa.null(), maintain_column_froms=True).get_final_froms()


def source_columns(statement: Select) -> list[Expression]:
    return [column for each in sources(statement) for column in each.columns]


def identifying_columns(source: sa.FromClause) -> list[Expression]:
    """The columns that tell the rows of a table or join apart, or none if that is not known."""
    if isinstance(source, sa.FromGrouping):
        return identifying_columns(source.element)
    if not isinstance(source, sa.Join):
        table = source.element if isinstance(source, sa.Alias) else source
        return list(source.primary_key) if isinstance(table, sa.Table) else []
    if source.full:
        return []
    left, right = identifying_columns(source.left), identifying_columns(source.right)
    # A side that is joined on its whole primary key cannot multiply the other side's rows, so its key is not needed.
    # Without it, the other side's index can do the sort.
    if right and set(right) <= _looked_up(source, source.left):
        return left
    if left and not source.isouter and set(left) <= _looked_up(source, source.right):
        return right
    return left + right if left and right else []


def _looked_up(join: sa.Join, by: sa.FromClause) -> set[Expression]:
    """The columns that the ON clause requires to equal a column of `by`."""
    on: Any = join.onclause
    terms = on.clauses if getattr(on, "operator", None) is operators.and_ else [on]
    pairs = [(t.left, t.right) for t in terms if isinstance(t, sa.BinaryExpression) and t.operator is operators.eq]
    known = set(by.columns)
    return {one for pair in pairs for one, other in (pair, pair[::-1]) if other in known}
