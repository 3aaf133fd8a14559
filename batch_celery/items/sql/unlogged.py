"""Notices that PostgreSQL has emptied an UNLOGGED table in a crash, which the step's checkpoint has survived."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from batch_celery.errors import StepError
from batch_celery.items.sql.catalog import qualified_name
from batch_celery.items.sql.generated_ids import entries
from batch_celery.model.context import StepContext

_CHECKPOINT_KEY = "unlogged_since"
# Crash recovery resets the server's statistics, and a replica has its own. A clean restart keeps them.
_LAST_RESET = sa.text(
    """SELECT extract(epoch FROM stats_reset)::text FROM pg_stat_archiver WHERE EXISTS (
        SELECT FROM pg_class WHERE relpersistence = 'u'
        AND oid IN (SELECT relid FROM pg_partition_tree(to_regclass(:table)) UNION SELECT to_regclass(:table))
    )"""
)


def check_unlogged(connection: sa.Connection, table: sa.Table, ctx: StepContext, checkpoint: Any) -> dict[str, Any]:
    """Raise `StepError` if committed rows are gone. Return what to add to the checkpoint once rows are written."""
    if connection.dialect.name != "postgresql":
        return {}
    if (last_reset := connection.scalar(_LAST_RESET, {"table": qualified_name(connection, table)})) is None:
        return {}
    others = ctx.partition_writer_checkpoints(_CHECKPOINT_KEY) if ctx.partition_name else ()
    for name, reset in entries([checkpoint, *others], _CHECKPOINT_KEY):
        if name == table.fullname and reset != last_reset:
            raise StepError(
                f"Table {table.name!r} is UNLOGGED, and the server has crashed or failed over since this step wrote "
                "to it, so those rows are gone. Undo what else the job has written and launch with --new, which runs "
                "every step again."
            )
    return {_CHECKPOINT_KEY: {table.fullname: last_reset}}
