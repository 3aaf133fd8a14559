"""Putting items back as they were, so that code which changes them in place does not do so twice."""

from collections.abc import Callable, Iterable
from typing import Any


def snapshot(items: Iterable[Any]) -> Callable[[], None]:
    """Note the fields of dicts, lists, dataclasses and pydantic models, one level deep. Returns the way back."""
    saved = [(fields, fields.copy()) for item in items if (fields := _fields(item)) is not None]

    def restore() -> None:
        for fields, before in saved:
            fields.clear()
            if isinstance(fields, list):
                fields.extend(before)
            else:
                fields.update(before)

    return restore


def _fields(item: Any) -> Any:
    if isinstance(item, dict | list):
        return item
    kind = type(item)
    is_record = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__pydantic_fields__")
    # A mapped object is the session's to put back.
    return getattr(item, "__dict__", None) if is_record and not hasattr(item, "_sa_instance_state") else None
