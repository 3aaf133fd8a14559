"""Inserts a row, or updates the one with the same key, with the same outcome on every database."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import sqlalchemy as sa

from batch_celery.errors import DefinitionError
from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.dialects.protocols import DirectInsert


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

    def execute(self, connection: sa.Connection, given: Sequence[str], rows: list[dict[str, object]]) -> None:
        """Write rows whose items had the keys `given`. Any other value in a row is a default, for a new row only."""
        changed, statement = self._changed(given), None
        if (also_set := self._also_set(given)) is not None and not self._may_hit_another_key(rows[0]):
            statement = self._dialect.upsert(self._table, self.key, changed, also_set)
        if statement is None:
            self._one_by_one(connection, rows, changed)
        else:
            connection.execute(statement, rows)

    def direct(self, connection: sa.Connection, given: Sequence[str], defaults: Sequence[str]) -> DirectInsert | None:
        """The dialect's faster way to `execute` rows with these keys, if it has one."""
        keys = [*given, *defaults]
        if (also_set := self._also_set(given)) is None or self._may_hit_another_key(keys):
            return None
        columns = [column for column in self._table.columns if column.key in keys]
        return self._dialect.direct_upsert(connection, columns, self.key, self._changed(given), also_set)

    def _changed(self, given: Sequence[str]) -> list[str]:
        return [name for name in given if not any(name == column.key for column in self.key)]

    def _also_set(self, given: Sequence[str]) -> dict[str, object] | None:
        """The `onupdate` values, which an upsert statement does not apply by itself. None if it cannot take them.

        It takes only SQL without parameters, because PyMySQL can bind none in the update clause.
        """
        columns = self._table.columns if self._changed(given) else ()
        onupdates: dict[str, Any] = {c.key: c.onupdate for c in columns if c.key not in given}
        updates = {name: each.arg for name, each in onupdates.items() if each is not None}
        is_sql = all(isinstance(each, sa.ClauseElement) and not each.compile().params for each in updates.values())
        return updates if is_sql else None

    def _may_hit_another_key(self, keys: Container[str]) -> bool:
        """Whether the dialect's upsert could update a row that has another value in the upsert's key."""
        if not self._dialect.upserts_on_any_unique_key:
            return False
        serial = self._table.autoincrement_column
        # AUTO_INCREMENT never gives an id that is taken, but a sequence may.
        generated = serial.name if serial is not None and serial.default is None and serial.key not in keys else None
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
