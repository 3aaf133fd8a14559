"""Asks MySQL's information_schema for what SQLAlchemy's reflection leaves out."""

import sqlalchemy as sa

# Even a binary collation ignores trailing spaces, unless it is NO PAD. A CHAR column always drops them.
_LOOSE_COLLATIONS = sa.text(
    """SELECT column_name, IF(data_type = 'char' AND collation_name REGEXP 'nopad|0900', 'char', collation_name)
    FROM information_schema.columns WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name
    AND collation_name IS NOT NULL AND (data_type = 'char' OR collation_name NOT REGEXP '(nopad|0900)_bin$')"""
)
_DEFAULTS = sa.text(
    "SELECT column_name, column_default FROM information_schema.columns "
    "WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name AND column_default <> 'NULL'"
)
_PREFIX_KEYS = sa.text(
    "SELECT 1 FROM information_schema.statistics WHERE table_schema = COALESCE(:schema, DATABASE()) "
    "AND table_name = :name AND NOT non_unique AND sub_part IS NOT NULL"
)


def loose_collations(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    return dict(connection.execute(_LOOSE_COLLATIONS, _names(connection, table)).all())


def defaults(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    """The SQL of each column's default. SQLAlchemy does not reflect every expression."""
    return dict(connection.execute(_DEFAULTS, _names(connection, table)).all())


def has_prefix_key(connection: sa.Connection, table: sa.Table) -> bool:
    return bool(connection.scalar(_PREFIX_KEYS, _names(connection, table)))


def _names(connection: sa.Connection, table: sa.Table) -> dict[str, str | None]:
    return {"schema": connection.schema_for_object(table), "name": table.name}
