"""The checkpoint of a `TableWriter` or an `OrmWriter`.

It is None, or a dict with some of the keys below. The value of each is a dict by the table's full name.
"""

from collections.abc import Iterable, Iterator
from typing import Any

GENERATED_IDS = "generated_ids"
"""The ids that the database has generated for the step, as a list of [lowest, highest] ranges."""
UNLOGGED_SINCE = "unlogged_since"
"""What the dialect's `unlogged_since` gave when the step wrote to the table."""


def entries(checkpoints: Iterable[object], key: str) -> Iterator[tuple[str, Any]]:
    """Each table's name and value under `key`. It looks into nested dicts too, as a `MultiWriter` stores them."""
    for checkpoint in checkpoints:
        if isinstance(checkpoint, dict):
            yield from checkpoint.get(key, {}).items()
            yield from entries(checkpoint.values(), key)
