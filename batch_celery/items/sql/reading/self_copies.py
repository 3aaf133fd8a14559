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

_TO_COPY = (
    "To copy between databases, name the source in the reader and the target in the step: "
    "Chunk(..., reader=SqlReader(select, database=SOURCE), database=TARGET)."
)


def check_not_self_copy(statement: Select, *, names_database: bool) -> None:
    """Call it with a select that is read from the running step's own database. The reader may name that one."""
    if (ctx := running.get(None)) is None:
        return
    claim = claim_of(ctx)
    step = getattr(claim.step, "step", claim.step)
    # A user's own class of reader may change the items.
    if not isinstance(step, Chunk) or (isinstance(step.reader, Reader) and not is_ours(type(step.reader))):
        return
    if (table := _only_table(statement)) is None:
        return
    database, writers = claim.transaction.database, list(_writers(step.writer))
    if not step.changes_items:
        is_copy = any(_writes_rows_back(writer, statement, table, ctx) for writer in writers)
    else:
        is_copy = any(_has_twin(writer, table) for writer in writers)
    if is_copy:
        raise DefinitionError(
            f"Step {ctx.step_name!r} would copy the table {table.name!r} onto itself, because it both reads and "
            f"writes in {database}. {_TO_COPY} To change rows in place, give the step a processor, and use one Table "
            "object for reading and writing."
        )
    # A copy that names one database can only have meant the repository's as the other.
    may_be_copy = step.changes_items and not names_database and database is not claim.reads.main
    if may_be_copy and any(_writes_to(writer, statement, table, ctx) for writer in writers):
        with claim.reads.read() as connection:
            is_in_both = sa.inspect(connection).has_table(table.name, table.schema)
        if is_in_both:
            raise DefinitionError(
                f"Step {ctx.step_name!r} would both read and write the table {table.name!r} in {database}, and "
                f"{claim.reads.main} has such a table too. {_TO_COPY} To change rows in place, give SqlReader the "
                "same database= as the step."
            )


def _writers(writer: object) -> Iterator[object]:
    yield writer
    for child in writer.writers.values() if isinstance(writer, MultiWriter | RoutingWriter) else ():
        yield from _writers(child)


def _only_table(statement: Select) -> sa.Table | None:
    tables = {column.table if isinstance(column, sa.Column) else None for column in statement.selected_columns}
    return table if len(tables) == 1 and isinstance(table := tables.pop(), sa.Table) else None


def _writes_to(writer: object, statement: Select, table: sa.Table, ctx: StepContext) -> bool:
    if type(writer) is OrmWriter:
        return writer.merge and any(map(is_entity, statement.column_descriptions))
    if type(writer) is not TableWriter:
        return False
    given: Any = resolve(writer.table, ctx)
    if isinstance(target := getattr(given, "__table__", given), sa.Table):
        return (target.name, target.schema) == (table.name, table.schema)
    return (target, resolve(writer.schema, ctx)) == (table.name, table.schema)


def _writes_rows_back(writer: object, statement: Select, table: sa.Table, ctx: StepContext) -> bool:
    if type(writer) is OrmWriter:
        return any(map(is_entity, statement.column_descriptions))
    if not (isinstance(writer, TableWriter) and _writes_to(writer, statement, table, ctx)):
        return False
    # Without the primary key, the rows are added as new ones, which may be meant.
    selected = {column.name for column in statement.selected_columns}
    return bool(writer.upsert) or {column.name for column in table.primary_key} <= selected


def _has_twin(writer: object, table: sa.Table) -> bool:
    """Two declarations of one name stand for tables in two databases."""
    target = getattr(writer.table, "__table__", writer.table) if type(writer) is TableWriter else None
    is_same = isinstance(target, sa.Table) and (target.name, target.schema) == (table.name, table.schema)
    return is_same and getattr(target, "metadata", None) is not table.metadata
