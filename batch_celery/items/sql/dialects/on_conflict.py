"""INSERT ... ON CONFLICT, which PostgreSQL and SQLite spell alike."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from batch_celery.items.sql.aliases import Column


def update_on_conflict(
    insert: postgresql.Insert | sqlite.Insert,
    key: Sequence[Column],
    changed: Sequence[str],
    also_set: Mapping[str, object],
) -> sa.Insert:
    if updates := {**also_set, **{name: insert.excluded[name] for name in changed}}:
        return insert.on_conflict_do_update(index_elements=key, set_=updates)
    return insert.on_conflict_do_nothing(index_elements=key)
