"""Turns a column's values into texts for a statement, without a call of Python code for each value."""

from collections.abc import Callable
from types import NoneType
from typing import Any

from batch_celery.items.sql.columns import Values


def spell_column(column: Values, spell: Callable[[Any], str]) -> list[str]:
    """The text that `spell` gives for each value, and NULL for None."""
    if NoneType in column.types:
        return ["NULL" if value is None else spell(value) for value in column.values]
    return list(map(spell, column.values))


def spell_texts(column: Values, quote: str, specials: str, escape: Callable[[str], str]) -> list[str]:
    """Each text between two `quote`s, and NULL for None. `escape` spells a text that has one of the `specials`."""
    joined = "".join(filter(None, column.values))
    if found := {special for special in specials if special in joined}:
        return spell_column(column, lambda text: f"{quote}{text}{quote}" if found.isdisjoint(text) else escape(text))
    return ["NULL" if text is None else f"{quote}{text}{quote}" for text in column.values]
