"""Users' tables on PostgreSQL."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from decimal import Decimal
from functools import partial

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from batch_celery.items.sql.aliases import Column, Expression, Select, SqlType
from batch_celery.items.sql.columns import Values
from batch_celery.items.sql.dialects.base import TableDialect
from batch_celery.items.sql.dialects.joined_columns import ColumnFetcher
from batch_celery.items.sql.dialects.on_conflict import update_on_conflict
from batch_celery.items.sql.dialects.postgresql import capacity, catalog, driver, repeated_hour
from batch_celery.items.sql.dialects.postgresql.column_fetching import Aggregator
from batch_celery.items.sql.dialects.postgresql.copying import Copier
from batch_celery.items.sql.dialects.postgresql.sequences import find_sequences
from batch_celery.items.sql.dialects.postgresql.updating import ArrayUpdater
from batch_celery.items.sql.dialects.postgresql.upserting import array_upsert
from batch_celery.items.sql.dialects.protocols import BulkLoader, ColumnSequence, DirectInsert, TextCheck

_BYTEA_OID = 17


class PostgreSqlTables(TableDialect):
    stores_nan = True
    stores_time_zones = True
    generates_ids_above_highest = False

    def sorts_as_it_compares(self, sql_type: SqlType) -> bool:
        if not isinstance(sql_type, sa.Float) or isinstance(sql_type, sa.Double):
            return True
        # FLOAT(1) to FLOAT(24) are other names for REAL.
        return not (isinstance(sql_type, sa.REAL) or 0 < (sql_type.precision or 53) <= 24)

    def key_processor(self, type_code: object) -> Callable[[object], object] | None:
        if type_code == _BYTEA_OID:
            return _as_bytes
        return repeated_hour.with_fixed_offset if type_code == repeated_hour.TIMESTAMPTZ_OID else None

    def distinct_primary_keys(
        self, connection: sa.Connection, columns: Sequence[Expression]
    ) -> AbstractContextManager[None]:
        if any(isinstance(column.type, sa.DateTime | sa.TypeDecorator) for column in columns):
            return driver.converting(connection, repeated_hour.TIMESTAMPTZ_OID, repeated_hour.unambiguous)
        return nullcontext()

    def size_of(self, column: Expression) -> Expression:
        return sa.func.octet_length(column if isinstance(column.type, sa.LargeBinary) else sa.cast(column, sa.Text))

    def column_fetcher(self, connection: sa.Connection, rows: Select) -> ColumnFetcher:
        return Aggregator(connection, rows)

    def loose_collations(self, connection: sa.Connection, table: sa.Table) -> dict[str, str]:
        return catalog.loose_collations(connection, table)

    def correct_types(
        self, connection: sa.Connection, table: sa.Table, reflected: dict[str, SqlType]
    ) -> dict[str, SqlType]:
        return catalog.without_domains(connection, table, reflected)

    def unlogged_since(self, connection: sa.Connection, table: sa.Table) -> str | None:
        return catalog.unlogged_since(connection, table)

    def text_checks(
        self, connection: sa.Connection, table: sa.Table, texts: Mapping[str, SqlType]
    ) -> dict[str, TextCheck]:
        # SQLAlchemy reflects only `name` and `"char"` as a plain String, so most tables need no query.
        limits = catalog.byte_limits(connection, table) if sa.String in map(type, texts.values()) else {}
        return {name: partial(capacity.check_bytes, size=size) for name, size in limits.items() if name in texts}

    def fit_own_type(self, values: Sequence[object], sql_type: SqlType) -> Sequence[object]:
        if isinstance(sql_type, postgresql.INTERVAL) and sql_type.fields:
            return capacity.fit_intervals(values, sql_type.fields)
        if isinstance(sql_type, postgresql.BIT):
            capacity.check_bits(values, sql_type)
        return values

    def element_type(self, sql_type: SqlType) -> SqlType | None:
        return sa.Numeric(scale=2) if isinstance(sql_type, postgresql.MONEY) else super().element_type(sql_type)

    def sequences(
        self, connection: sa.Connection, table: sa.Table, columns: Mapping[str, Column], declared: Mapping[str, str]
    ) -> list[ColumnSequence]:
        return find_sequences(connection, table, columns, declared)

    def bulk_updater(self, connection: sa.Connection, table: sa.Table) -> ArrayUpdater:
        return ArrayUpdater(connection, table)

    def bulk_loader(self, connection: sa.Connection, table: sa.Table) -> BulkLoader | None:
        return Copier(connection, table) if driver.can_copy(connection) else None

    def as_parameters(self, column: Values) -> Sequence[object]:
        if Decimal not in column.types:
            return column.values
        # psycopg2 sends an infinite Decimal as NaN.
        return [str(each) if isinstance(each, Decimal) and each.is_infinite() else each for each in column.values]

    def upsert(
        self, table: sa.Table, key: Sequence[Column], changed: Sequence[str], also_set: Mapping[str, object]
    ) -> sa.Insert:
        return update_on_conflict(postgresql.insert(table), key, changed, also_set)

    def direct_upsert(
        self,
        connection: sa.Connection,
        columns: Sequence[Column],
        key: Sequence[Column],
        changed: Sequence[str],
        also_set: Mapping[str, object],
    ) -> DirectInsert | None:
        return array_upsert(connection, columns, key, changed, also_set)


def _as_bytes(value: object) -> object:
    return bytes(value) if isinstance(value, memoryview) else value  # psycopg2 gives a memoryview.
