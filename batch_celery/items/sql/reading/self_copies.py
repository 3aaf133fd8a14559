"""Refuses a step that would copy a table onto itself. Its author meant to name two databases, and named one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from batch_celery.errors import DefinitionError
from batch_celery.items.composite import MultiWriter, RoutingWriter
from batch_celery.items.sql.aliases import Select
from batch_celery.items.sql.orm_writer import OrmWriter
from batch_celery.items.sql.reading.selects import is_entity
from batch_celery.items.sql.table_writer import TableWriter
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Reader, is_ours, resolve
from batch_celery.model.steps import Chunk
from batch_celery.runtime.context import claim_of, running


def check_not_self_copy(statement: Select) -> None:
    """Call it with a select that is read from the running step's own database."""
    if (ctx := running.get(None)) is None:
        return
    claim = claim_of(ctx)
    step = getattr(claim.step, "step", claim.step)
    # A user's own class of reader may change the items.
    if not isinstance(step, Chunk) or (isinstance(step.reader, Reader) and not is_ours(type(step.reader))):
        return
    for writer in _writers(step.writer):
        if (table := _copied_table(statement, writer, ctx, has_processor=step.processor is not None)) is not None:
            raise DefinitionError(
                f"Step {ctx.step_name!r} would copy the table {table.name!r} onto itself, because it both reads and "
                f"writes in {claim.transaction.database}. To copy between databases, name the source in the reader "
                "and the target in the step: Chunk(..., reader=SqlReader(select, database=SOURCE), database=TARGET). "
                "To change rows in place, give the step a processor, and use one Table object for reading and writing."
            )


def _writers(writer: object) -> Iterator[object]:
    yield writer
    for child in writer.writers.values() if isinstance(writer, MultiWriter | RoutingWriter) else ():
        yield from _writers(child)


def _copied_table(statement: Select, writer: object, ctx: StepContext, *, has_processor: bool) -> sa.Table | None:
    columns: list[Any] = list(statement.selected_columns)
    tables = {column.table if isinstance(column, sa.Column) else None for column in columns}
    if len(tables) != 1 or not isinstance(table := tables.pop(), sa.Table):
        return None
    if type(writer) is OrmWriter:
        return table if not has_processor and any(map(is_entity, statement.column_descriptions)) else None
    if type(writer) is not TableWriter or (has_processor and not isinstance(writer.table, sa.Table | type)):
        return None
    given: Any = resolve(writer.table, ctx)
    target = getattr(given, "__table__", given)
    if isinstance(target, sa.Table):
        is_same = (target.name, target.schema) == (table.name, table.schema)
    else:
        is_same = (target, resolve(writer.schema, ctx)) == (table.name, table.schema)
    if has_processor:
        # Two declarations of one name stand for tables in two databases.
        return table if is_same and target.metadata is not table.metadata else None
    # Without the primary key, the rows are added as new ones, which may be meant.
    has_key = {column.name for column in table.primary_key} <= {column.name for column in columns}
    return table if is_same and (writer.upsert or has_key) else None
