"""What the reader and the writer both need to send Django queries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Q

from batch_celery.django.databases import aliases_of
from batch_celery.django.orm.participant import has_joined
from batch_celery.model.context import StepContext
from batch_celery.runtime.context import claim_of

T = TypeVar("T")
Rows: TypeAlias = Any
"""A QuerySet. Its private parts are used too, which the type stubs leave out."""

_VALUES_PER_QUERY = 500


def batches(values: Sequence[T], width: int = 1) -> Iterator[Sequence[T]]:
    """Cut values into parts that fit one query on any database. Each value takes `width` parameters."""
    size = max(1, _VALUES_PER_QUERY // width)
    return (values[start : start + size] for start in range(0, len(values), size))


def among(names: Sequence[str], rows: Sequence[Sequence[object]]) -> Q:
    """The condition that these fields or annotations have the values of one of the rows."""
    if len(names) == 1 and all(row[0] is not None for row in rows):
        return Q((f"{names[0]}__in", [row[0] for row in rows]))
    return Q(*(Q(*map(equals, names, row)) for row in rows), _connector=Q.OR)


def equals(name: str, value: object) -> Q:
    return Q((f"{name}__isnull", True) if value is None else (name, value))


def step_alias(ctx: StepContext) -> str | None:
    """An alias whose SQL is part of the step's transaction, if there is one."""
    # To ask about an alias may take a connection, so the likely ones come first.
    likely = aliases_of(claim_of(ctx).transaction.database.url)
    return next(filter(has_joined, [*likely, DEFAULT_DB_ALIAS]), None)


def is_same_database(alias: str, other: str) -> bool:
    return alias == other or (has_joined(alias) and has_joined(other))


def primary_of(alias: str) -> str:
    """The alias that this one is declared a replica of, or else the alias itself."""
    return str(connections[alias].settings_dict["TEST"]["MIRROR"] or alias)


def forget_queries(aliases: Iterable[str]) -> None:
    """With DEBUG, Django keeps the text of 9,000 statements, however long. Do what it does for each request."""
    for connection in map(connections.__getitem__, aliases if settings.DEBUG else ()):
        if not connection.force_debug_cursor:  # A test is counting them.
            connection.queries_log.clear()
