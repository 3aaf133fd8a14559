"""Marks the strings in the JSON attributes of loaded objects, so that they stay strings wherever they are copied."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from batch_celery.model.json_strings import mark_json_strings


def is_json(column: sa.ColumnElement[Any]) -> bool:
    """Whether it is a JSON column. A part of one, such as `data["name"]`, is not: that takes plain text out of JSON."""
    column = column.element if isinstance(column, sa.Label) else column
    stored = column.type.impl_instance if isinstance(column.type, sa.TypeDecorator) else column.type
    return isinstance(column, sa.ColumnClause) and isinstance(stored, sa.JSON)


@lru_cache(256)
def json_attributes(kind: type) -> list[str]:
    """The JSON attributes of a mapped class or a Django model. Any other class has none."""
    mapper: Any = sa.inspect(kind, raiseerr=False)
    if mapper is not None:
        return [name for name, column in mapper.columns.items() if is_json(column)]
    fields = getattr(getattr(kind, "_meta", None), "concrete_fields", ())
    return [each.attname for each in fields if each.get_internal_type() == "JSONField"]


def mark_object(loaded: object) -> None:
    kind: type = type(loaded)
    if names := json_attributes(kind):
        mark_json_strings(vars(loaded), names)


def mark_objects(items: Sequence[object]) -> None:
    """Plain rows cost only a look at the first."""
    kind: type = type(items[0]) if items else object
    if hasattr(kind, "_sa_class_manager") or hasattr(kind, "_meta"):
        for item in items if any(map(json_attributes, set(map(type, items)))) else ():
            mark_object(item)
