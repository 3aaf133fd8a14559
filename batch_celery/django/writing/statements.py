"""Updates many rows, each to its own values, with one statement.

bulk_update() builds three expressions for each value, which is slow. On PostgreSQL it also casts to the column's type,
which clips a text that is too long.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from django.db import connections
from django.db.models.expressions import DatabaseDefault
from django.db.models.sql import UpdateQuery

from batch_celery.django.queries import batches
from batch_celery.django.writing.values import is_expression
from batch_celery.errors import StepError

_MOST_CHARACTERS = 1 << 20
"""The values of one statement. MySQL refuses a statement that is larger than its max_allowed_packet."""


def update_rows(alias: str, fields: Sequence[Any], instances: Sequence[Any]) -> None:
    """Save these fields, which are of one table. No two instances are of the same row."""
    meta = fields[0].model._meta.concrete_model._meta
    for batch in batches(instances, len(meta.pk_fields) + len(fields)):
        for part in small_parts(batch, fields):
            _update(connections[alias], meta, fields, part)


def small_parts(instances: Sequence[Any], fields: Sequence[Any]) -> list[Sequence[Any]]:
    """Cut instances into parts whose long values fit one statement."""
    kinds = ("TextField", "JSONField", "BinaryField", "CharField")
    names = [each.attname for each in fields if each.get_internal_type() in kinds]
    parts: list[Sequence[Any]] = []
    start = size = 0
    for place, instance in enumerate(instances if names else (), 1):
        values = (vars(instance).get(name) for name in names)
        size += sum(len(each if isinstance(each, str | bytes | memoryview) else str(each)) for each in values)
        if size >= _MOST_CHARACTERS:
            parts.append(instances[start:place])
            start, size = place, 0
    return [*parts, instances[start:]] if start < len(instances) else parts


def _update(connection: Any, meta: Any, fields: Sequence[Any], instances: Sequence[Any]) -> None:
    quote, compiler = connection.ops.quote_name, UpdateQuery(meta.model).get_compiler(connection=connection)
    columns = [quote(each.column) for each in meta.pk_fields]
    keys = [[f.get_db_prep_value(getattr(each, f.attname), connection) for f in meta.pk_fields] for each in instances]
    is_row = " AND ".join(f"{column} = %s" for column in columns)
    assignments: list[str] = []
    parameters: list[object] = []
    for field in fields:
        cases = []
        for key, instance in zip(keys, instances, strict=True):
            sql, values = _value(compiler, field, getattr(instance, field.attname))
            cases.append(f"WHEN {is_row} THEN {sql}")
            parameters += (*key, *values)
        # No row reaches the ELSE. It tells PostgreSQL the type of the values.
        otherwise = f" ELSE {quote(field.column)}" if connection.vendor == "postgresql" else ""
        assignments.append(f"{quote(field.column)} = CASE {' '.join(cases)}{otherwise} END")
    if len(columns) == 1:
        where = f"{columns[0]} IN ({', '.join(['%s'] * len(keys))})"
    else:
        where = " OR ".join([f"({is_row})"] * len(keys))
    with connection.cursor() as cursor:
        statement = f"UPDATE {quote(meta.db_table)} SET {', '.join(assignments)} WHERE {where}"
        cursor.execute(statement, [*parameters, *(value for key in keys for value in key)])


def _value(compiler: Any, field: Any, value: Any) -> tuple[str, Sequence[object]]:
    if is_expression(value):
        default: Any = value
        value = default.expression if isinstance(value, DatabaseDefault) else value
        value = value.resolve_expression(compiler.query, allow_joins=False, for_save=True)
        if value.contains_aggregate or value.contains_over_clause:
            raise StepError(f"{field.model.__name__}.{field.name} cannot be set to {value!r}. Use a Subquery.")
    value = field.get_db_prep_save(value, connection=compiler.connection)
    has_placeholder = hasattr(field, "get_placeholder")
    placeholder = field.get_placeholder(value, compiler, compiler.connection) if has_placeholder else "%s"
    if hasattr(value, "as_sql"):
        sql, parameters = compiler.compile(value)
        return placeholder % sql, parameters
    return ("NULL", ()) if value is None else (placeholder, (value,))
