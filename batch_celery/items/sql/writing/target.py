"""The table that a `TableWriter` fills: finds it, and matches the keys of items to its columns."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from types import NoneType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Mapper

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.mappings import normalized_name
from batch_celery.items.sql.columns import Values
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.writing.target_column import TargetColumn
from batch_celery.items.values import Formats


class Target:
    """`given` is a table's name, a `Table` or an ORM class."""

    def __init__(self, connection: sa.Connection, given: Any, schema: str | None, formats: Formats) -> None:
        self.reflected = isinstance(given, str)
        found = reflect_table(connection, given, schema) if self.reflected else sa.inspect(given, raiseerr=False)
        attributes: dict[str, Any] = {}
        if isinstance(found, Mapper):
            if found.inherits is not None or found.version_id_col is not None:
                raise DefinitionError(
                    f"{given.__name__} uses inheritance or a version counter, which only the ORM can fill in. "
                    "Write it with OrmWriter."
                )
            found, attributes = found.local_table, dict(found.columns.items())
        if not isinstance(found, sa.Table):
            raise DefinitionError(f"TableWriter needs a table's name, a Table or an ORM class, not {given!r}.")
        self.table = found
        dialect = table_dialect(connection)
        stored = {} if self.reflected else dialect.stored_types(connection, found)
        self.columns = {c.key: TargetColumn(c, stored.get(c.name), connection, formats) for c in found.columns}
        texts = {each.column.name: each for each in self.columns.values() if each.kind is str}
        text_types = {name: stored.get(name, each.type) for name, each in texts.items()}
        for name, check in dialect.text_checks(connection, found, text_types).items():
            texts[name].text_check = check
        nullable = dialect.nullable_key_columns(connection, found)
        self._nullable_key = [each for each in self.columns.values() if each.column.name in nullable]
        self._exact = {each.column.name: each for each in self.columns.values()} | self.columns
        self._exact |= {name: self.columns[c.key] for name, c in attributes.items() if found.c.contains_column(c)}

    def match(self, keys: Iterable[str]) -> dict[str, TargetColumn]:
        """Find each key's column. Case, spaces and hyphens matter only where they tell two columns apart."""
        matched: dict[TargetColumn, str] = {}
        for key in keys:
            column = self._exact.get(key) or self._loose_match(key)
            if matched.setdefault(column, key) != key:
                raise StepError(
                    f"The keys {matched[column]!r} and {key!r} both name the column {column.column.name!r} of "
                    f"{self.table.name!r}. Drop one in the processor."
                )
        return {key: column for column, key in matched.items()}

    def check_key(self, given: Mapping[TargetColumn, Values]) -> None:
        """Refuse NULL as a row's whole primary key, or in an upsert's key, where the database would store it."""
        for each in self._nullable_key:
            if not each.is_key and len(self.table.primary_key) > 1:
                continue
            has_default = each.column.default is not None or each.column.server_default is not None
            if NoneType in given[each].types if each in given else not has_default:
                problem = (
                    f"An item has no {each.column.name!r}, which is in the primary key of {self.table.name!r}. Give it "
                    "one. SQLite generates ids only for a column that is declared INTEGER PRIMARY KEY."
                )
                raise sa.exc.IntegrityError(None, None, ValueError(problem))

    def null_by_default(self, connection: sa.Connection) -> set[str]:
        """The names of a reflected table's columns for which leaving them out is the same as giving NULL."""
        table = self.table
        if table.name in sa.inspect(connection).get_view_names(connection.schema_for_object(table)):
            return set()  # A view's columns do not show the defaults of its table.
        defaulted = table_dialect(connection).unreflected_defaults(connection, table)
        return {c.name for c in table.columns if c.nullable and c.server_default is None and c.name not in defaulted}

    def _loose_match(self, key: object) -> TargetColumn:
        candidates = {
            column for name, column in self._exact.items() if normalized_name(name) == normalized_name(str(key))
        }
        if len(candidates) == 1:
            return candidates.pop()
        near = difflib.get_close_matches(str(key), self._exact, 1)
        raise StepError(
            f"Table {self.table.name!r} has no column {key!r}{f' (is it {near[0]!r}?)' if near else ''}; it has "
            f"{', '.join(self.columns)}. Add the column, or rename or drop the key in the processor."
        )


def reflect_table(connection: sa.Connection, name: str, schema: str | None) -> sa.Table:
    """Read a table's definition from the database, with the types corrected that SQLAlchemy gets wrong."""
    try:
        table = sa.Table(name, sa.MetaData(), schema=schema, autoload_with=connection, resolve_fks=False)
    except sa.exc.NoSuchTableError:
        hint = "Name a schema with schema=." if "." in name else "Create it first, for example in an earlier step."
        where = f" in schema {schema!r}" if schema else ""
        raise StepError(f"There is no table {name!r}{where} in {connection.engine.url}. {hint}") from None
    types = table_dialect(connection).correct_types(connection, table, {c.name: c.type for c in table.columns})
    for column in table.columns:
        column.type = types[column.name]
        if isinstance(column.type, sa.JSON):
            column.type.none_as_null = True
    return table
