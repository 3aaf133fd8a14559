"""Compares the values of a model's fields."""

import json
from enum import Enum
from typing import Any

from batch_celery.runtime.undo.snapshots import IMMUTABLE


def row_of(instance: Any) -> tuple[object, object]:
    return instance._meta.concrete_model, instance.pk


def comparable(field: Any, value: Any) -> object:
    """A stand-in for the value that does not change when the value is changed in place."""
    if type(value) in IMMUTABLE or is_expression(value):
        return value
    if not getattr(value, "_committed", True):  # A new file, which may have the name of the old one.
        return object()
    value = field.get_prep_value(value.value if isinstance(value, Enum) else value)
    if type(value) in IMMUTABLE:
        return value
    if isinstance(value, memoryview | bytearray):
        return bytes(value)
    try:
        return (json.dumps(value, sort_keys=True, default=str),)
    except TypeError:  # Keys that cannot be sorted, or that JSON does not have.
        return (str(value),)


def same(one: object, other: object) -> bool:
    if is_expression(one) or is_expression(other):
        return one is other  # An equal expression that was set anew is to be applied again.
    return (one == other and isinstance(one, bool) == isinstance(other, bool)) or (one != one and other != other)


def is_expression(value: object) -> bool:
    return type(value) not in IMMUTABLE and hasattr(value, "resolve_expression")
