"""Asks SQLite's pragmas for what SQLAlchemy's reflection leaves out."""

import sqlalchemy as sa

_LOOSE_COLLATIONS = sa.text(
    """SELECT part.name, upper(part.coll) FROM pragma_index_list(:name, :schema) AS list,
    pragma_index_xinfo(list.name, :schema) AS part
    WHERE list."unique" AND part.key AND part.name IS NOT NULL AND upper(part.coll) <> 'BINARY'"""
)
# SQLite allows NULL in a primary key, unless the column is NOT NULL. The exception is an INTEGER PRIMARY KEY, where
# NULL becomes a generated id. It is the only primary key that has no index.
_NULLABLE_KEY_COLUMNS = sa.text(
    """SELECT name FROM pragma_table_info(:name, :schema) WHERE pk AND NOT "notnull"
    AND EXISTS (SELECT 1 FROM pragma_index_list(:name, :schema) WHERE origin = 'pk')"""
)
_DECLARED_TYPES = sa.text("SELECT name, upper(type) FROM pragma_table_info(:name, :schema)")


def loose_collations(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    return dict(connection.execute(_LOOSE_COLLATIONS, _names(connection, table)).all())


def nullable_key_columns(connection: sa.Connection, table: sa.Table) -> set[str]:
    return set(connection.scalars(_NULLABLE_KEY_COLUMNS, _names(connection, table)))


def declared_types(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    """Each column's type as CREATE TABLE spelt it, in capitals."""
    return dict(connection.execute(_DECLARED_TYPES, _names(connection, table)).all())


def _names(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    return {"name": table.name, "schema": connection.schema_for_object(table) or "main"}
