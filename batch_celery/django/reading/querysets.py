"""Takes a QuerySet apart: its order, and what makes its rows unique. Refuses one that cannot be paged."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db import connections, models
from django.db.models.expressions import Col, ColPairs, Ref
from django.db.models.functions import Now, Random

from batch_celery.django.queries import Rows
from batch_celery.errors import DefinitionError

_BY_PRIMARY_KEY = 'If the order does not matter, use order_by("pk").'


class Key(NamedTuple):
    """One term of a sort order. `expression` is resolved against the query."""

    expression: Any
    descending: bool
    nulls_last: bool
    """Where NULL comes in this direction."""


def as_queryset(given: object) -> Rows:
    """A copy of the QuerySet, or all rows of a manager or a model."""
    if isinstance(given, type) and issubclass(given, models.Model):
        given = given._default_manager
    if not isinstance(given, models.QuerySet | models.Manager):
        raise DefinitionError(
            f"QuerySetReader needs a QuerySet, a manager or a model, not a {type(given).__name__}. For SQL text, use "
            "SqlReader."
        )
    rows: Rows = given.all()
    query = rows.query
    # Meta.ordering often names a field that changes, and paging by that loses rows. Only reverse() asks for it.
    if query.standard_ordering:
        query.default_ordering = False
    if query.is_sliced:
        raise DefinitionError("QuerySetReader pages the queryset itself. Remove the slice, and limit it with filter().")
    if query.combinator or query.distinct_fields:
        what = f"{query.combinator}()" if query.combinator else "distinct() on fields"
        raise DefinitionError(
            f"QuerySetReader cannot page a queryset with {what}. Read "
            f'{rows.model.__name__}.objects.filter(pk__in=...), and give that filter its values("pk").'
        )
    if query.extra_order_by or query.extra_tables:
        raise DefinitionError("QuerySetReader cannot page by extra(order_by=, tables=). Use order_by() and filter().")
    for name, annotation in query.annotations.items():
        if annotation.contains_over_clause:
            raise DefinitionError(
                f"QuerySetReader cannot page the window function {name!r}, because each page would compute it over "
                "its own rows. Use a Subquery, or read it with SqlReader."
            )
    return rows


def sort_keys(rows: Rows) -> list[Key]:
    """The order that Django would give the rows. This adds the joins that it needs to the query."""
    rows.query.get_initial_alias()
    if not rows.ordered:
        return []
    keys, compiler = [], rows.query.get_compiler(rows.db)
    if rows._fields is not None:  # A foreign key among the values() sorts by its id, not by its model's ordering.
        compiler.select = compiler.get_select()[0]
    for term, _ in compiler.get_order_by():
        is_default = not (term.nulls_first or term.nulls_last)
        nulls_last = default_nulls_last(rows, term.descending) if is_default else bool(term.nulls_last)
        keys += [Key(each, term.descending, nulls_last) for each in _columns(term.expression)]
    return keys


def default_nulls_last(rows: Rows, descending: bool) -> bool:
    return bool(connections[rows.db].features.nulls_order_largest != descending)


def primary_key(rows: Rows) -> list[Any]:
    return [rows.query.resolve_ref(field.attname) for field in rows.model._meta.pk_fields]


def group_columns(rows: Rows, keys: list[Key]) -> list[Any] | None:
    """What tells the rows apart if values() has grouped them or made them distinct. None if the primary key does."""
    query = rows.query
    if rows._fields is None or not (query.distinct or isinstance(query.group_by, tuple)):
        return None
    grouped = query.group_by or ()
    ordered = [key.expression for key in keys]  # Django groups by these too.
    plain = [column for each in (*_selected(query), *grouped, *ordered) for column in _columns(each)]
    found = list(dict.fromkeys(each for each in plain if not each.contains_aggregate))
    return None if set(primary_key(rows)) <= set(found) and not _repeated(query, found) else found


def check_pageable(rows: Rows, keys: list[Key], groups: list[Any] | None) -> None:
    model = rows.model.__name__
    for expression, *_ in keys:
        if expression.contains_over_clause or any(isinstance(each, Random | Now) for each in _parts(expression)):
            raise DefinitionError(f"The order of the {model} rows would differ from page to page. {_BY_PRIMARY_KEY}")
        if (kind := _kind(expression)) in ("JSONField", "ArrayField", "HStoreField", "BinaryField"):
            raise DefinitionError(
                f"QuerySetReader cannot page by a {kind}. Order by a Cast() to a number or text. {_BY_PRIMARY_KEY}"
            )
    if groups == []:
        raise DefinitionError(f"The {model} queryset has only aggregates. Use aggregate() in a tasklet.")
    if groups is None and (column := _repeated(rows.query, [*_selected(rows.query), *(k.expression for k in keys)])):
        other = column.target.model.__name__
        raise DefinitionError(
            f"The queryset selects or orders by {other}.{column.target.name}, of which one {model} may have several. "
            f"Read {other} instead, or use prefetch_related() or an aggregate such as Max()."
        )


def may_repeat_rows(query: Any) -> bool:
    return any(query.alias_refcount[alias] and _crosses(query, alias, to_many=True) for alias in query.alias_map)


def shared_columns(query: Any, expression: Any) -> list[Any]:
    """The columns in an expression that belong to a row to which several of the query's rows may refer."""
    return [each for each in _parts(expression) if isinstance(each, Col) and _crosses(query, each.alias, to_many=False)]


def own_columns(query: Any, expression: Any) -> list[Any]:
    """The other columns in an expression."""
    shared = shared_columns(query, expression)
    return [each for each in _parts(expression) if isinstance(each, Col) and each not in shared]


def describe(rows: Rows, expression: Any) -> str:
    if isinstance(expression, Col):
        return f"{expression.alias}.{expression.target.column}"
    sql, parameters = rows.query.get_compiler(rows.db).compile(expression)
    return f"{sql} with {', '.join(map(str, parameters))}" if parameters else str(sql)


def field_name(rows: Rows, expression: Any) -> str:
    """What an item calls an expression's value, or "" if it has no such field."""
    query = rows.query
    if rows._fields is None:
        fields = {field.attname: field.get_col(query.base_table) for field in rows.model._meta.local_concrete_fields}
    else:
        fields = dict(zip(query.values_select, query.select, strict=False))
    return next((name for name, each in (fields | query.annotation_select).items() if each == expression), "")


def may_be_long_text(expression: Any) -> bool:
    if isinstance(expression, Col) and expression.target.max_length and _kind(expression) != "TextField":
        return bool(expression.target.max_length > 255)
    return _kind(expression) in ("CharField", "TextField")


def _kind(expression: Any) -> str:
    field = expression._output_field_or_none
    return "" if field is None else str(field.get_internal_type())


def _selected(query: Any) -> list[Any]:
    return [*query.select, *query.annotation_select.values()]


def _columns(expression: Any) -> list[Any]:
    expression = expression.get_source_expressions()[0] if isinstance(expression, Ref) else expression
    return list(expression.get_cols()) if isinstance(expression, ColPairs) else [expression]


def _parts(expression: Any) -> Iterator[Any]:
    """The parts of an expression, without those inside its aggregates and subqueries."""
    yield expression
    if not isinstance(expression, models.Aggregate | models.Subquery) and hasattr(expression, "get_source_expressions"):
        for child in expression.get_source_expressions():
            yield from _parts(child)


def _repeated(query: Any, expressions: list[Any]) -> Any:
    """A column in the expressions that can have several values for one row of the model, or None."""
    columns = (part for each in expressions for part in _parts(each) if isinstance(part, Col))
    return next((each for each in columns if _crosses(query, each.alias, to_many=True)), None)


def _crosses(query: Any, alias: str, *, to_many: bool) -> bool:
    """Whether the joins that lead to a table include a one-to-many relation, or else a many-to-one relation."""
    while (join := query.alias_map.get(alias)) is not None and join.parent_alias is not None:
        relation = join.join_field
        # The join of a GenericRelation has its reverse side.
        is_generic = getattr(getattr(relation, "field", None), "one_to_many", False)
        if (relation.one_to_many or is_generic) if to_many else (relation.many_to_one and not is_generic):
            return True
        alias = join.parent_alias
    return False
