"""Gets a table ready for a file of unknown columns."""

import os
from collections.abc import Callable
from typing import Annotated, Unpack

import pydantic
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from batch_celery.errors import InputError, StepError
from batch_celery.items.files.csv.params import CsvOptions
from batch_celery.items.files.csv.reader import CsvReader
from batch_celery.items.files.restart.rereading import first_change
from batch_celery.items.files.storage.settings import StorageOptions
from batch_celery.items.table_types import find_table, row_type_of
from batch_celery.model.context import StepContext
from batch_celery.model.paths import is_url
from batch_celery.model.urls import Url

_MAX_NAME_BYTES = 63
"""PostgreSQL silently cuts a longer name."""
_RESERVED_PREFIXES = ("batch_", "pg_", "sqlite_")


def _check_table_name(name: str) -> str:
    if name.lower().startswith(_RESERVED_PREFIXES):
        raise ValueError(f"names that start with {', '.join(_RESERVED_PREFIXES)} are reserved. Choose another")
    if not 0 < len(name.encode()) <= _MAX_NAME_BYTES or not name.isprintable() or name != name.strip():
        raise ValueError(f"a name must be 1 to {_MAX_NAME_BYTES} bytes of printable text, with no space at either end")
    return name


TableName = Annotated[str, pydantic.AfterValidator(_check_table_name)]
"""A parameter that names a table. It refuses the names of the repository's tables and of the database's own."""


def prepare_table(
    ctx: StepContext,
    path: str | os.PathLike[str],
    name: str,
    options: CsvOptions,
    *,
    state_key: str,
    **storage: Unpack[StorageOptions],
) -> None:
    """Create the table `name` if it is missing, with a text column for each column of the file.

    On a restart, fail if the table was dropped, or if `options` would change a row that may already be loaded. For
    that check, `ctx.job_state[state_key]` lists the options that the instance has used. Call this in every execution,
    from a tasklet with `transactional=False` and `allow_start_if_complete=True`.
    """
    shown = str(Url.parse(path)) if isinstance(path, str) and is_url(path) else path
    if not sa.inspect(ctx.connection).has_table(name):
        if state_key in ctx.job_state:
            raise StepError(f"Table {name!r} was dropped, so the load cannot go on. Run with --new.")
        _create_table(ctx, shown, name, options.reader_for(ctx, path, **storage))
    table = find_table(ctx.connection, name)
    has_rows = ctx.connection.execute(sa.select(sa.literal(1)).select_from(table).limit(1)).first()
    current = options.model_dump(include=set(options.options_class().model_fields))
    earlier = [each for each in ctx.job_state.get(state_key, []) if each != current] if has_rows else []

    def reader_with(values: dict[str, object]) -> CsvReader:
        return options.from_params(values).reader_for(ctx, path, row_type_of(table), **storage)

    for each in earlier:
        _check_same_values(ctx, shown, table, reader_with, each, current)
    ctx.job_state[state_key] = [*earlier, current]


def _create_table(ctx: StepContext, path: str | os.PathLike[str], name: str, reader: CsvReader) -> None:
    reader.partitions(ctx, 1)  # This checks the whole file, so that an unreadable one leaves no table behind.
    columns = reader.column_names(ctx)
    _check_column_names(path, columns)
    text = sa.Text().with_variant(mysql.LONGTEXT(charset="utf8mb4"), "mysql", "mariadb")
    table = sa.Table(name, sa.MetaData(), *(sa.Column(column, text) for column in columns))
    try:
        table.create(ctx.connection)
    except sa.exc.DBAPIError:
        # The import of another file may have created it just now.
        if not sa.inspect(ctx.connection).has_table(table.name):
            raise


def _check_column_names(path: str | os.PathLike[str], names: list[str]) -> None:
    if not names:
        raise InputError(
            f"{path} is empty, so it gives no names for the columns of a new table. Create the table, or set columns."
        )
    seen = set()
    for name in names:
        if len(name.encode()) > _MAX_NAME_BYTES or "\0" in name or name.casefold() in seen:
            raise InputError(
                f"{path}: {name[:80]!r} cannot name a column, which takes up to {_MAX_NAME_BYTES} bytes and must "
                "differ from the others in more than case. Rename it, or set columns and header_line."
            )
        seen.add(name.casefold())


def _check_same_values(
    ctx: StepContext,
    path: str | os.PathLike[str],
    table: sa.Table,
    reader_with: Callable[[dict[str, object]], CsvReader],
    before: dict[str, object],
    now: dict[str, object],
) -> None:
    """Fail if any row of the file gives other values with the options `now` than with those `before`.

    A reader makes a like check, but it knows only the options that its own partition has used.
    """
    # The reader checks `escapechar` and `null` itself, on the committed rows alone. The other two change no value.
    before = now | before | {name: now[name] for name in ("escapechar", "null", "allow_subtotals", "drop_records")}
    if before == now:
        return
    old, new = reader_with(before), reader_with(now)
    if line := first_change(old.outcomes(ctx), new.outcomes(ctx)):
        changed = ", ".join(f"{name}={value!r}" for name, value in before.items() if value != now[name])
        raise InputError(
            f"{path}, line {line}: this row may already be loaded as it read with {changed}, and now it reads "
            f"otherwise. Go on with the earlier options, or delete the file's rows from {table.name!r} and run with "
            "--new."
        )
