"""Users' tables on MySQL and MariaDB."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.types import NullType

from batch_celery.db.mysql.packets import fit_inserts
from batch_celery.items.sql.aliases import Column, Expression, Select, SqlType
from batch_celery.items.sql.columns import UnfitValue
from batch_celery.items.sql.dialects.base import TableDialect
from batch_celery.items.sql.dialects.mysql import catalog, repeated_hour
from batch_celery.items.sql.dialects.mysql.inserting import LongInsert
from batch_celery.items.sql.dialects.mysql.sequences import find_sequences
from batch_celery.items.sql.dialects.protocols import ColumnSequence, DirectInsert

# It tries a day in winter and one in summer, because some zones equal UTC for half of the year.
_SESSION_IS_UTC = "SELECT UNIX_TIMESTAMP('2020-01-01') = 1577836800 AND UNIX_TIMESTAMP('2020-07-01') = 1593561600"
_KEEPS_ZERO = "SELECT FIND_IN_SET('NO_AUTO_VALUE_ON_ZERO', @@sql_mode)"


class MySqlTables(TableDialect):
    indexes_tuple_comparisons = False  # MariaDB scans the table for them.
    stores_durations_as_time = True
    clips_excess_whitespace = True
    upserts_on_any_unique_key = True

    def sorted_length(self, connection: sa.Connection, sql_type: SqlType) -> int | None:
        if not isinstance(sql_type, sa.String | sa.LargeBinary | NullType):
            return None
        # The setting counts bytes, and a character has up to four.
        longest: int = connection.exec_driver_sql("SELECT @@max_sort_length DIV 4 - 1").scalar_one()
        length = getattr(sql_type, "length", None)
        return None if length and length <= longest else longest

    def local_time_columns(
        self, connection: sa.Connection, rows: Select, columns: Sequence[Expression]
    ) -> set[Expression]:
        return repeated_hour.timestamp_columns(connection, rows, columns)

    def loose_collations(self, connection: sa.Connection, table: sa.Table) -> dict[str, str]:
        return catalog.loose_collations(connection, table)

    def unreflected_defaults(self, connection: sa.Connection, table: sa.Table) -> set[str]:
        return set(catalog.defaults(connection, table))

    def has_prefix_key(self, connection: sa.Connection, table: sa.Table) -> bool:
        return catalog.has_prefix_key(connection, table)

    def fit_own_type(self, values: Sequence[object], sql_type: SqlType) -> Sequence[object]:
        if isinstance(sql_type, mysql.BIT):
            for index, value in enumerate(values):
                if isinstance(value, str):  # MySQL would store its character codes.
                    raise UnfitValue(f"it holds bits, and {value!r:.60} is text. Give an int", index)
        return values

    def is_default_decimal(self, sql_type: SqlType) -> bool:
        return getattr(sql_type, "precision", None) == 10  # A plain NUMERIC becomes DECIMAL(10, 0).

    def is_single_precision(self, sql_type: SqlType) -> bool:
        return isinstance(sql_type, sa.FLOAT)

    def fraction_digits(self, sql_type: SqlType) -> int:
        return getattr(sql_type, "fsp", None) or 0

    def shifts_utc_times(self, connection: sa.Connection, sql_type: SqlType) -> bool:
        # MySQL takes the value for a TIMESTAMP to be in the session's zone.
        return isinstance(sql_type, sa.TIMESTAMP) and not connection.exec_driver_sql(_SESSION_IS_UTC).scalar()

    def replaces_zero_id(self, connection: sa.Connection) -> bool:
        return not connection.scalar(sa.text(_KEEPS_ZERO))

    def sequences(
        self, connection: sa.Connection, table: sa.Table, columns: Mapping[str, Column], declared: Mapping[str, str]
    ) -> list[ColumnSequence]:
        return find_sequences(connection, table, columns, declared) if connection.dialect.supports_sequences else []

    def direct_insert(self, connection: sa.Connection, table: sa.Table, keys: Sequence[str]) -> DirectInsert:
        return LongInsert(connection, table.insert(), keys)

    def upsert(
        self, table: sa.Table, key: Sequence[Column], changed: Sequence[str], also_set: Mapping[str, object]
    ) -> sa.Insert | None:
        if any("%" in table.c[name].name for name in changed):
            return None  # In the update clause, SQLAlchemy escapes a percent sign twice.
        insert = mysql.insert(table)
        updates = {**also_set, **{name: insert.inserted[name] for name in changed}}
        # MySQL has no DO NOTHING. Setting a column to itself has that effect.
        return insert.on_duplicate_key_update(updates or {key[0].key: key[0]})

    def direct_upsert(
        self,
        connection: sa.Connection,
        columns: Sequence[Column],
        key: Sequence[Column],
        changed: Sequence[str],
        also_set: Mapping[str, object],
    ) -> DirectInsert | None:
        statement = self.upsert(key[0].table, key, changed, also_set)
        return None if statement is None else LongInsert(connection, statement, [column.key for column in columns])

    def limit_insert_size(self, connection: sa.Connection, row_sizes: Iterable[int]) -> None:
        fit_inserts(connection, max(row_sizes))
