"""Sorts and splits a QuerySet by the fields of its items, for `Grouped` and `Partitioned(by=)`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from itertools import pairwise
from typing import Any
from uuid import UUID

from django.db.models import Q

from batch_celery.django.queries import Rows

RANGE = "field_range"
"""In a partition's values: a field, and the start and the end of its range. An open side is None."""


def column_for(rows: Rows, name: str) -> str | None:
    """The name by which to order and filter for one of an item's fields. None if the database does not have it."""
    for field in rows.model._meta.concrete_fields:
        if name in (field.name, field.attname) and name not in rows.query.annotations:
            return str(field.attname) if not rows._fields or name in rows._fields else None
    return name if name in rows.query.annotation_select else None


def led_by(rows: Rows, fields: Sequence[str]) -> Rows:
    """The rows, ordered by these fields first."""
    if not fields:
        return rows
    query, columns = rows.query, [column_for(rows, name) for name in fields]
    order = list(query.order_by or (rows.model._meta.ordering if query.default_ordering else ()))
    own = [term for term in order if isinstance(term, str) and term.removeprefix("-") in columns]
    added = [column for column in columns if column not in {term.removeprefix("-") for term in own}]
    return rows.order_by(*own, *added, *(term for term in order if term not in own))


def ranges(rows: Rows, column: str, parts: int) -> list[list[Any]] | None:
    """About `parts` values for `RANGE`, with equally many rows each. None if the field's values cannot be stored."""
    values = rows.filter(Q((f"{column}__isnull", False))).prefetch_related(None).order_by(column)
    values.query.standard_ordering, values.query.select_for_update = True, False
    rest = values = values.values_list(column, flat=True)
    cuts: list[Any] = []
    while parts > 1 and (last := list(rest[(place := max(rest.count() // parts - 1, 0)) : place + 1])):
        rest, parts = values.filter(Q((f"{column}__gt", last[0]))), parts - 1
        cuts += rest[:1]
    if not all(isinstance(cut, int | str | Decimal | date | UUID) for cut in cuts):
        return None
    return [[column, start, end] for start, end in pairwise([None, *cuts, None])]


def within(rows: Rows, column: str, start: object, end: object) -> Rows:
    """NULL belongs to the first range."""
    if start is not None:
        rows = rows.filter(Q((f"{column}__gte", start)))
    if end is None:
        return rows
    below = Q((f"{column}__lt", end))
    return rows.filter(below | Q((f"{column}__isnull", True)) if start is None else below)
