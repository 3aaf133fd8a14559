"""How a list writes an execution's parameters."""

from collections.abc import Mapping
from typing import Any

from batch_celery.flower import theme
from batch_celery.model.text import without_secrets

_MOST = 6
_START, _END = 16, 40


def brief(params: Mapping[str, Any]) -> list[str]:
    """Each is cut by itself, so a long one hides no other. The cut spares the end, where a path has its file's name."""
    found = []
    for name, value in list(without_secrets(params).items())[:_MOST]:
        text = str(value)
        text = text if len(text) <= _START + _END + 1 else f"{text[:_START]}…{text[-_END:]}"
        found.append(theme.shown(f"{name}={text}", 200))
    return found + [f"and {len(params) - _MOST} more"] * (len(params) > _MOST)
