"""`import_csv path=FILE table=NAME` loads a CSV file or a workbook into a table, in partitions.

The file may be in a zip, or at a URL such as s3://bucket/payments.xlsx. A missing table is created with text columns.
For one that exists, values are converted to its types.
"""

from typing import Annotated

import sqlalchemy as sa
from pydantic import BeforeValidator, NonNegativeInt

from batch_celery import Chunk, Flow, NotIdentifying, Param, Partitioned, Skip, StepContext, tasklet
from batch_celery.items import (
    CsvReader,
    FileOrUrl,
    TableName,
    TableWriter,
    UploadOptions,
    find_table,
    prepare_table,
    row_type_of,
)
from workers.app import batch

ROW_ERRORS = (ValueError, sa.exc.IntegrityError, sa.exc.DataError)


def as_count(given: object) -> object:
    return {"true": 100_000, "false": 0}.get(str(given).lower(), given)


class ImportParams(UploadOptions):
    path: FileOrUrl
    table: TableName
    skip_bad: Annotated[NonNegativeInt, BeforeValidator(as_count), NotIdentifying] = 0
    """How many bad rows may be skipped. With 0, the first one stops the load."""


# MySQL commits DDL by itself, so the step is not transactional. It runs on each restart, whose options may differ.
@tasklet(transactional=False, transferable=True, allow_start_if_complete=True)
def prepare(ctx: StepContext) -> None:
    prepare_table(ctx, ctx.params.path, ctx.params.table, UploadOptions.from_params(ctx.params), state_key="readings")


def read_file(ctx: StepContext) -> CsvReader:
    with ctx.read_connection() as connection:
        table = find_table(connection, ctx.params.table)
    return UploadOptions.from_params(ctx.params).reader_for(ctx, Param("path"), row_type_of(table))


load = Chunk(
    "load",
    reader=read_file,
    writer=TableWriter(Param("table")),
    skip=Skip(*ROW_ERRORS, total_limit=Param("skip_bad"), exit_code="COMPLETED WITH SKIPS"),
    transferable=True,
)

flow = Flow(prepare, Partitioned(load))
import_csv = batch.job("import_csv", flow, params=ImportParams)
