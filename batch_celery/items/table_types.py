"""Finds a table by its name, and derives a reader's row type from its columns."""

from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, NotRequired

import pydantic
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from batch_celery.items.files.rows import Scale
from batch_celery.items.sql.writing.kinds import python_type_of
from batch_celery.items.sql.writing.target import reflect_table
from batch_celery.items.values import TYPES


def find_table(connection: sa.Connection, name: str, schema: str | None = None) -> sa.Table:
    """Read a table's definition from the database, as `TableWriter` does. Raises StepError if it does not exist."""
    return reflect_table(connection, name, schema)


def row_type_of(table: sa.Table) -> dict[str, object]:
    """A file reader's row type, with a field for each column of `table` that is not computed."""
    return {column.name: _field_type(column) for column in table.columns if column.computed is None}


def _field_type(column: sa.Column[Any]) -> object:
    sql_type: Any = column.type
    # Other types, such as JSON, stay text. TableWriter converts them.
    hint: Any = kind if (kind := python_type_of(sql_type)) in TYPES else str
    if isinstance(sql_type, mysql.TINYINT) and sql_type.display_width == 1:
        hint = bool
    elif isinstance(sql_type, sa.Float):
        hint = float
    elif hint is Decimal and sql_type.precision is not None:
        places = sql_type.scale or 0
        hint = Annotated[Decimal, Scale(places), pydantic.AfterValidator(_scale_check(places))]
    if column.nullable and not column.primary_key:
        return NotRequired[hint | None]
    has_default = column.server_default is not None or column is column.table.autoincrement_column
    return NotRequired[hint] if has_default else hint


def _scale_check(places: int) -> Callable[[Decimal], Decimal]:
    """Refuse a number that the database would round silently. Pydantic's `decimal_places` takes three times as long."""
    step = Decimal(1).scaleb(-places)

    def check(number: Decimal) -> Decimal:
        if not number.same_quantum(step) and Fraction(number) % Fraction(step):
            raise ValueError(f"the column holds only {places} decimal places")
        return number

    return check
