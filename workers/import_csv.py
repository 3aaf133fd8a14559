"""`import_csv path=FILE table=NAME` loads any CSV file into a table, in partitions.

A missing table is created with text columns. For one that exists, values are converted to its types.
"""

from collections.abc import Sequence
from typing import Annotated

import sqlalchemy as sa

from batch_celery import (
    Chunk,
    Flow,
    Listener,
    NotIdentifying,
    Param,
    Partitioned,
    Skip,
    SkippedItem,
    StepContext,
    StepError,
    current_step,
    tasklet,
)
from batch_celery.items import (
    CsvOptions,
    CsvReader,
    ExistingFile,
    TableName,
    TableWriter,
    find_table,
    prepare_table,
    row_type_of,
)
from workers.app import batch

ROW_ERRORS = (ValueError, sa.exc.IntegrityError, sa.exc.DataError)


class ImportParams(CsvOptions):
    path: ExistingFile
    table: TableName
    skip_bad: Annotated[bool, NotIdentifying] = False


# MySQL commits DDL by itself, so the step is not transactional. It runs on each restart, whose options may differ.
@tasklet(transactional=False, transferable=True, allow_start_if_complete=True)
def prepare(ctx: StepContext) -> None:
    prepare_table(ctx, ctx.params.path, ctx.params.table, CsvOptions.from_params(ctx.params), state_key="readings")


def read_file(ctx: StepContext) -> CsvReader:
    with ctx.read_connection() as connection:
        table = find_table(connection, ctx.params.table)
    return CsvOptions.from_params(ctx.params).make_reader(Param("path"), row_type_of(table))


def bad_row(error: str) -> StepError:
    return StepError(f"{error.strip().rstrip('.')}. To load the rest and list such rows, run again with skip_bad=true.")


class StopAtBadRow(Listener):
    """`Skip` makes the step search a failed chunk for the bad row. Without `skip_bad`, this then fails the step."""

    def on_skip(self, ctx: StepContext, skipped: SkippedItem, item: object, error: Exception) -> None:
        if not ctx.params.skip_bad:
            raise bad_row(skipped.error)


class RowWriter(TableWriter):
    """Without `skip_bad`, ends that search at the first bad row. If a file is loaded twice, every row is bad."""

    is_searching = False
    """A write has failed. Without `skip_bad` the step is about to end, so this never needs to be reset."""

    def write(self, items: Sequence[object]) -> None:
        try:
            super().write(items)
        except ROW_ERRORS as error:
            if self.is_searching and len(items) == 1 and not current_step().params.skip_bad:
                raise bad_row(str(getattr(error, "orig", error))) from None
            self.is_searching = True
            raise


load = Chunk(
    "load",
    reader=read_file,
    writer=RowWriter(Param("table")),
    skip=Skip(*ROW_ERRORS, limit=100_000, exit_code="COMPLETED WITH SKIPS"),
    listeners=[StopAtBadRow()],
    transferable=True,
)

flow = Flow(prepare, Partitioned(load))
import_csv = batch.job("import_csv", flow, params=ImportParams)
