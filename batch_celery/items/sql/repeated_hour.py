"""Tells apart the two passes of the hour that autumn repeats, in a session whose zone has daylight saving.

PostgreSQL gives such times their offset, but Python compares times of one zone by the clock alone. MySQL gives a
TIMESTAMP as the clock's time alone, so it is read and compared as seconds since 1970 instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

import sqlalchemy as sa

POSTGRESQL_TIMESTAMPTZ = 1184
_MYSQL_TIMESTAMP = 7
_NEVER_TIMESTAMP = (sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.String, sa.Uuid, sa.Date)
_LONGEST_SHIFT = 2 * 3600


def with_fixed_offset(value: Any) -> Any:
    if isinstance(value, datetime) and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=timezone(offset), fold=0)
    return value


@contextmanager
def fixed_offsets(connection: sa.Connection) -> Iterator[None]:
    """Have PostgreSQL's driver give repeated times a fixed offset, or the ORM would take two rows for one."""
    from psycopg.adapt import Loader
    from psycopg.pq import Format

    adapters = connection.connection.driver_connection.adapters  # type: ignore[union-attr]
    usual = adapters.get_loader(POSTGRESQL_TIMESTAMPTZ, Format.TEXT)

    class Exact(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            self.usual = usual(oid, context)

        def load(self, data: Any) -> Any:
            value = self.usual.load(data)
            is_repeated = value.replace(fold=1 - value.fold).utcoffset() != value.utcoffset()
            return with_fixed_offset(value) if is_repeated else value

    adapters.register_loader(POSTGRESQL_TIMESTAMPTZ, Exact)
    try:
        yield
    finally:
        adapters.register_loader(POSTGRESQL_TIMESTAMPTZ, usual)


def mysql_timestamps(connection: sa.Connection, rows: Any, columns: Sequence[Any]) -> set[Any]:
    """Which of these columns of the select `rows` are a TIMESTAMP. A model may well declare one as DateTime."""
    unsure = [column for column in columns if not isinstance(column.type, _NEVER_TIMESTAMP)]
    if connection.dialect.name not in ("mysql", "mariadb") or not unsure:
        return set()
    select = rows.with_only_columns(*(column.label(None) for column in unsure), maintain_column_froms=True)
    with connection.execute(select.limit(0)) as result:
        kinds = [each[1] for each in result.cursor.description]
    return {column for column, kind in zip(unsure, kinds, strict=True) if kind == _MYSQL_TIMESTAMP}


def seconds(column: Any) -> Any:
    """A TIMESTAMP as it is stored. MariaDB gives NULL for the zero date, which sorts before all others."""
    return sa.case((column.is_not(None), sa.func.coalesce(sa.func.unix_timestamp(column), 0)))


def is_second_pass(column: Any) -> Any:
    return sa.func.unix_timestamp(column) != sa.func.unix_timestamp(sa.func.concat(column))


def roughly(column: Any, moment: Any, *, later: bool) -> sa.ColumnElement[bool]:
    """A condition that an index can serve. It holds at least for the rows from `moment` on, or else up to it."""
    if moment < _LONGEST_SHIFT:
        return sa.true()
    shift = _LONGEST_SHIFT if later else -_LONGEST_SHIFT
    clock = sa.func.from_unixtime(moment)
    # The same moment by the offset that the zone has a little later, or had a little earlier.
    other = sa.func.timestampadd(sa.text("SECOND"), -shift, sa.func.from_unixtime(moment + shift))
    bound = (sa.func.least if later else sa.func.greatest)(clock, sa.func.coalesce(other, clock))
    condition: sa.ColumnElement[bool] = column >= bound if later else column <= bound
    return condition
