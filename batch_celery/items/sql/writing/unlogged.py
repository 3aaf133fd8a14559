"""Notices that a server crash has emptied an UNLOGGED table, while the checkpoint still counts its rows as written."""

from __future__ import annotations

import sqlalchemy as sa

from batch_celery.errors import StepError
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.writing.stored import UNLOGGED_SINCE, entries
from batch_celery.model.context import StepContext


def check_unlogged(
    connection: sa.Connection, table: sa.Table, ctx: StepContext, checkpoint: object
) -> dict[str, object]:
    """Raise `StepError` if committed rows are gone. Return what to add to the checkpoint once rows are written."""
    if (since := table_dialect(connection).unlogged_since(connection, table)) is None:
        return {}
    others = ctx.partition_writer_checkpoints(UNLOGGED_SINCE) if ctx.partition_name else ()
    for name, stored in entries([checkpoint, *others], UNLOGGED_SINCE):
        if name == table.fullname and stored != since:
            raise StepError(
                f"Table {table.name!r} is UNLOGGED, and the server has crashed or failed over since this step wrote "
                "to it, so those rows are gone. Undo what else the job has written and launch with --new, which runs "
                "every step again."
            )
    return {UNLOGGED_SINCE: {table.fullname: since}}
