"""`import_csv path=FILE table=NAME` loads any CSV file into a table, in partitions.

A missing table is created with text columns. For one that exists, values are converted to its types.
"""

from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NotRequired, Self

import pydantic
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from batch_celery import (
    Chunk,
    DefinitionError,
    Flow,
    InputError,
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
from batch_celery.items import CsvReader, TableWriter
from batch_celery.items.files.rereading import first_change
from batch_celery.items.files.rows import Scale
from batch_celery.items.sql.target import reflect_table
from batch_celery.items.values import TYPES
from workers.app import batch

# PostgreSQL would cut a longer name short without a word.
NAME_BYTES = 63
RESERVED = ("batch_", "pg_", "sqlite_")
ROW_ERRORS = (ValueError, sa.exc.IntegrityError, sa.exc.DataError)


class Options(pydantic.BaseModel):
    """CsvReader's options. None identifies the instance, so a failed load can go on with the one that it asked for."""

    encoding: Annotated[str, NotIdentifying] = "utf-8"
    delimiter: Annotated[str | None, NotIdentifying] = None
    quotechar: Annotated[str, NotIdentifying] = '"'
    escapechar: Annotated[str | None, NotIdentifying] = None
    null: Annotated[str | None, NotIdentifying] = None
    skip_spaces: Annotated[bool | None, NotIdentifying] = None
    trim: Annotated[bool | None, NotIdentifying] = None
    header_line: Annotated[int | None, NotIdentifying] = None
    columns: Annotated[str | None, NotIdentifying] = None
    footer: Annotated[int | None, NotIdentifying] = None
    allow_subtotals: Annotated[bool, NotIdentifying] = False
    drop_records: Annotated[bool, NotIdentifying] = False
    ignore_extra: Annotated[bool, NotIdentifying] = False
    date_format: Annotated[str | None, NotIdentifying] = None
    decimal: Annotated[str | None, NotIdentifying] = None
    max_record_size: Annotated[int, NotIdentifying] = 8 << 20


class ImportParams(Options):
    path: Path
    table: str
    skip_bad: Annotated[bool, NotIdentifying] = False

    @pydantic.field_validator("path")
    @classmethod
    def find_file(cls, path: Path) -> Path:
        # Workers run in another folder, and two spellings of one file must be one instance.
        path = path.expanduser().resolve()
        if not path.is_file():
            raise ValueError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}. Check the path")
        return path

    @pydantic.field_validator("table")
    @classmethod
    def check_table(cls, table: str) -> str:
        if table.lower().startswith(RESERVED):
            raise ValueError(f"names that start with {', '.join(RESERVED)} are reserved. Choose another")
        if not 0 < len(table.encode()) <= NAME_BYTES or not table.isprintable() or table != table.strip():
            raise ValueError(f"a name must be 1 to {NAME_BYTES} bytes of printable text, with no space at either end")
        return table

    @pydantic.model_validator(mode="after")
    def check_options(self) -> Self:
        try:
            make_reader(self.model_dump(include=set(Options.model_fields)), None)
        except DefinitionError as error:
            raise ValueError(str(error)) from None
        return self


def make_reader(options: dict[str, Any], table: sa.Table | None) -> CsvReader:
    typed: dict[str, Any] = {
        "delimiter": "\t" if options["delimiter"] in (r"\t", "tab") else options["delimiter"],
        "columns": [name.strip() for name in options["columns"].split(",")] if options["columns"] else None,
    }
    row = None if table is None else {c.name: hint_for(c) for c in table.columns if c.computed is None}
    return CsvReader(Param("path"), row, **options | typed)


def hint_for(column: sa.Column[Any]) -> Any:
    """What a column's text is converted to. TableWriter takes text for the other types, such as JSON."""
    sql_type: Any = column.type
    hint: Any = sql_type.python_type if sql_type.python_type in TYPES else str
    if isinstance(sql_type, mysql.TINYINT) and sql_type.display_width == 1:
        hint = bool
    elif isinstance(sql_type, sa.Float):
        hint = float
    elif hint is Decimal and sql_type.precision is not None:
        places = sql_type.scale or 0
        hint = Annotated[Decimal, Scale(places), pydantic.AfterValidator(fits_scale(places))]
    if column.nullable and not column.primary_key:
        return NotRequired[hint | None]
    has_default = column.server_default is not None or column is column.table.autoincrement_column
    return NotRequired[hint] if has_default else hint


def fits_scale(places: int) -> Callable[[Decimal], Decimal]:
    """Refuse what the database would round without a word. Pydantic's `decimal_places` takes three times as long."""
    step = Decimal(1).scaleb(-places)

    def check(number: Decimal) -> Decimal:
        if not number.same_quantum(step) and Fraction(number) % Fraction(step):
            raise ValueError(f"the column holds only {places} decimal places")
        return number

    return check


def find_table(ctx: StepContext, connection: sa.Connection) -> sa.Table:
    return reflect_table(connection, ctx.params["table"], None)


def options_of(ctx: StepContext) -> dict[str, Any]:
    return {name: ctx.params.get(name, field.default) for name, field in Options.model_fields.items()}


# DDL on MySQL commits by itself. The step runs in every execution, since the options may differ in each.
@tasklet(transactional=False, transferable=True, allow_start_if_complete=True)
def prepare(ctx: StepContext) -> None:
    options = options_of(ctx)
    if not sa.inspect(ctx.connection).has_table(ctx.params["table"]):
        if "readings" in ctx.job_state:
            raise StepError(f"Table {ctx.params['table']!r} was dropped, so the load cannot go on. Run with --new.")
        create_table(ctx, make_reader(options, None))
    table = find_table(ctx, ctx.connection)
    has_rows = ctx.connection.execute(sa.select(sa.literal(1)).select_from(table).limit(1)).first()
    earlier = [each for each in ctx.job_state.get("readings", []) if each != options] if has_rows else []
    for each in earlier:
        check_same_reading(ctx, table, each, options)
    ctx.job_state["readings"] = [*earlier, options]


def create_table(ctx: StepContext, reader: CsvReader) -> None:
    reader.partitions(ctx, 1)  # A file that cannot be read is to leave no table behind.
    names, seen = reader.column_names(ctx), set()
    if not names:
        raise InputError(
            f"{ctx.params['path']} is empty, so it gives no names for the columns of a new table. Create the table, "
            "or set columns."
        )
    for name in names:
        if len(name.encode()) > NAME_BYTES or "\0" in name or name.casefold() in seen:
            raise InputError(
                f"{ctx.params['path']}: {name[:80]!r} cannot name a column, which takes up to {NAME_BYTES} bytes and "
                "must differ from the others in more than case. Rename it, or set columns and header_line."
            )
        seen.add(name.casefold())
    text = sa.Text().with_variant(mysql.LONGTEXT(charset="utf8mb4"), "mysql", "mariadb")
    table = sa.Table(ctx.params["table"], sa.MetaData(), *(sa.Column(name, text) for name in names))
    try:
        table.create(ctx.connection)
    except sa.exc.DBAPIError:
        # The import of another file may have made it just now.
        if not sa.inspect(ctx.connection).has_table(table.name):
            raise


def check_same_reading(ctx: StepContext, table: sa.Table, before: dict[str, Any], now: dict[str, Any]) -> None:
    """The reader checks its own partition's history. Only the job knows of every option that any partition used."""
    # The reader checks the first two itself, on the committed rows alone. The others change no value.
    before = before | {name: now[name] for name in ("escapechar", "null", "allow_subtotals", "drop_records")}
    if before == now:
        return
    if line := first_change(make_reader(before, table).outcomes(ctx), make_reader(now, table).outcomes(ctx)):
        changed = ", ".join(f"{name}={value!r}" for name, value in before.items() if value != now[name])
        raise InputError(
            f"{ctx.params['path']}, line {line}: this row may already be loaded as it read with {changed}, "
            f"and now it reads otherwise. Go on with the earlier options, or delete the file's rows from "
            f"{table.name!r} and run with --new."
        )


def read_file(ctx: StepContext) -> CsvReader:
    with ctx.read_connection() as connection:
        return make_reader(options_of(ctx), find_table(ctx, connection))


def stop_at(problem: str) -> StepError:
    return StepError(
        f"{problem.strip().rstrip('.')}. To load the rest and list such rows, run again with skip_bad=true."
    )


class StopAtBadRow(Listener):
    """The step always has a `Skip`, which makes it look for the row at fault. Only `skip_bad` lets it go on."""

    def on_skip(self, ctx: StepContext, skipped: SkippedItem, item: Any, error: Exception) -> None:
        if not ctx.params["skip_bad"]:
            raise stop_at(skipped.error)


class RowWriter(TableWriter):
    """Without `skip_bad`, ends the search at the first rejected row; a file loaded twice has nothing else."""

    is_searching = False

    def write(self, items: Sequence[Any]) -> None:
        try:
            super().write(items)
        except ROW_ERRORS as error:
            if self.is_searching and len(items) == 1 and not current_step().params["skip_bad"]:
                raise stop_at(str(getattr(error, "orig", error))) from None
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
