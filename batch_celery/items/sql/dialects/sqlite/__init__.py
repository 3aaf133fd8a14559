"""Users' tables on SQLite."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from batch_celery.items.sql.aliases import Column, SqlType
from batch_celery.items.sql.dialects.base import TableDialect
from batch_celery.items.sql.dialects.on_conflict import update_on_conflict
from batch_celery.items.sql.dialects.protocols import DirectInsert, TextCheck
from batch_celery.items.sql.dialects.sqlite import capacity, catalog
from batch_celery.items.sql.dialects.sqlite.inserting import MultiRowInsert


class SqliteTables(TableDialect):
    stores_exact_decimals = False

    def sorts_as_it_compares(self, sql_type: SqlType) -> bool:
        return True

    def loose_collations(self, connection: sa.Connection, table: sa.Table) -> dict[str, str]:
        return catalog.loose_collations(connection, table)

    def correct_types(
        self, connection: sa.Connection, table: sa.Table, reflected: dict[str, SqlType]
    ) -> dict[str, SqlType]:
        # SQLAlchemy does not know the type STRING, and reflects it as NUMERIC.
        declared = catalog.declared_types(connection, table)
        return reflected | {name: sa.String() for name, spelling in declared.items() if "STRING" in spelling}

    def stored_types(self, connection: sa.Connection, table: sa.Table) -> dict[str, SqlType]:
        return {}  # SQLite enforces no length or scale, so those of the `Table` count.

    def nullable_key_columns(self, connection: sa.Connection, table: sa.Table) -> set[str]:
        return catalog.nullable_key_columns(connection, table)

    def text_checks(
        self, connection: sa.Connection, table: sa.Table, texts: Mapping[str, SqlType]
    ) -> dict[str, TextCheck]:
        return {
            name: capacity.check_stays_text
            for name, spelling in catalog.declared_types(connection, table).items()
            if name in texts and capacity.has_numeric_affinity(spelling)
        }

    def fit_decimals(self, numbers: Sequence[Decimal | None], scale: int | None) -> Sequence[Decimal | None]:
        return capacity.fit_decimals(numbers, scale)

    def is_single_precision(self, sql_type: SqlType) -> bool:
        return False

    def fraction_digits(self, sql_type: SqlType) -> int:
        return 6

    def direct_insert(self, connection: sa.Connection, table: sa.Table, keys: Sequence[str]) -> DirectInsert | None:
        # SQLAlchemy applies a schema_translate_map only to the statements that it runs itself.
        is_translated = connection.schema_for_object(table) != table.schema
        return None if is_translated else MultiRowInsert(connection, table, keys)

    def upsert(
        self, table: sa.Table, key: Sequence[Column], changed: Sequence[str], also_set: Mapping[str, object]
    ) -> sa.Insert:
        return update_on_conflict(sqlite.insert(table), key, changed, also_set)
