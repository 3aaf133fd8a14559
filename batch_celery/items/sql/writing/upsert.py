"""Inserts a row, or updates the one with the same key, with the same outcome on every database."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from batch_celery.errors import DefinitionError
from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.dialects import table_dialect


class Upsert:
    """Rows are applied in order, so the last one with a key wins. Columns that a row leaves out keep their values."""

    def __init__(self, connection: sa.Connection, table: sa.Table, key: Sequence[Column]) -> None:
        self._table, self._dialect = table, table_dialect(connection)
        unique = _unique_keys(connection, table)
        names = {column.name for column in key} or (unique[0] if unique else set())
        if not names or names not in unique:
            have = "; ".join(", ".join(sorted(each)) for each in unique if each) or "none"
            raise DefinitionError(
                f"An upsert into {table.name!r} needs a primary key or unique constraint"
                f"{' on ' + ', '.join(sorted(names)) if names else ''}. Those it has: {have}. "
                "Add one, or name one with upsert=[...]."
            )
        self.key = [column for column in table.columns if column.name in names]
        # An index on the first characters of a column makes different keys collide.
        self._by_prefix = self._dialect.has_prefix_key(connection, table)
        self._other_keys = [each for each in unique if each and each != names]

    def execute(self, connection: sa.Connection, rows: list[dict[str, object]]) -> None:
        """Write rows that all have the same keys."""
        changed = [name for name in rows[0] if not any(name == column.key for column in self.key)]
        # An upsert statement does not apply `onupdate`, so it is added here. That works only for SQL without
        # parameters, because PyMySQL can bind none in the update clause.
        onupdates: dict[str, Any] = {c.key: c.onupdate for c in self._table.columns if changed and c.key not in rows[0]}
        updates = {name: each.arg for name, each in onupdates.items() if each is not None}
        is_sql = all(isinstance(each, sa.ClauseElement) and not each.compile().params for each in updates.values())
        statement = None
        if is_sql and not self._may_hit_another_key(rows[0]):
            statement = self._dialect.upsert(self._table, self.key, changed, updates)
        if statement is None:
            self._one_by_one(connection, rows, changed)
        else:
            connection.execute(statement, rows)

    def _may_hit_another_key(self, row: dict[str, object]) -> bool:
        """Whether the dialect's upsert could update a row that has another value in the upsert's key."""
        if not self._dialect.upserts_on_any_unique_key:
            return False
        serial = self._table.autoincrement_column
        # AUTO_INCREMENT never gives an id that is taken, but a sequence may.
        generated = serial.name if serial is not None and serial.default is None and serial.key not in row else None
        return self._by_prefix or any(generated not in key for key in self._other_keys)

    def _one_by_one(self, connection: sa.Connection, rows: list[dict[str, object]], changed: list[str]) -> None:
        for row in rows:
            key = {column: row.get(column.key) for column in self.key}
            same = [column == value if value is not None else sa.false() for column, value in key.items()]
            if changed:
                update = self._table.update().where(*same).values({name: row[name] for name in changed})
                found = connection.execute(update).rowcount > 0
            else:
                found = connection.execute(sa.select(*self.key).where(*same)).first() is not None
            if not found:
                connection.execute(self._table.insert(), row)


def _unique_keys(connection: sa.Connection, table: sa.Table) -> list[set[str]]:
    """The unique keys that the database has, whatever the `Table` says. The primary key is first, and may be empty."""
    inspector, place = sa.inspect(connection), (table.name, connection.schema_for_object(table))
    keys: list[Sequence[str | None]] = [inspector.get_pk_constraint(*place)["constrained_columns"]]
    for index in inspector.get_indexes(*place, include_auto_indexes=True):
        partial = any(option.endswith("_where") for option in index.get("dialect_options", {}))
        if index["unique"] and not partial:
            keys.append(index["column_names"])
    return [set(map(str, key)) for key in keys]
