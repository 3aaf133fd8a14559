"""What the database says about a table, where a `Table` or SQLAlchemy's reflection leaves something out."""

from __future__ import annotations

import copy
import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.types import TypeEngine

from batch_celery.db.dialects import MYSQL

# For each column of a domain, or of an array of one: the type at the bottom, as in "numeric(12,2)", and whether an
# array lies on the way.
_BASE_TYPES = sa.text(
    """WITH RECURSIVE types (name, type, modifier, is_array) AS (
        SELECT attname, atttypid, atttypmod, false FROM pg_attribute WHERE attrelid = to_regclass(:table) AND attnum > 0
        UNION ALL SELECT name, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, greatest(modifier, typtypmod),
            is_array OR typtype <> 'd'
        FROM types JOIN pg_type ON pg_type.oid = type WHERE typtype = 'd' OR typcategory = 'A'
    )
    SELECT name, format_type(type, modifier), is_array FROM types JOIN pg_type ON pg_type.oid = type
    WHERE typtype <> 'd' AND typcategory <> 'A'"""
)


def qualified_name(connection: sa.Connection, item: sa.Table | sa.Sequence) -> str:
    """The quoted name with its schema, as the server reads it."""
    parts = filter(None, (connection.schema_for_object(item), item.name))
    return ".".join(map(connection.dialect.identifier_preparer.quote, parts)).replace("%%", "%")


def stored_types(connection: sa.Connection, table: sa.Table) -> dict[str, TypeEngine[Any]]:
    """The types that a declared table's columns really have. MySQL makes DECIMAL(10, 0) of a plain `Numeric`."""
    try:
        columns = sa.inspect(connection).get_columns(table.name, connection.schema_for_object(table))
    except sa.exc.NoSuchTableError:  # The step may yet create it.
        return {}
    return without_domains(connection, table, {column["name"]: column["type"] for column in columns})


def without_domains(
    connection: sa.Connection, table: sa.Table, types: dict[str, TypeEngine[Any]]
) -> dict[str, TypeEngine[Any]]:
    """Replace each domain by its base type. SQLAlchemy reflects that without its length, scale, zone and brackets."""
    domains = [name for name, each in types.items() if isinstance(getattr(each, "item_type", each), postgresql.DOMAIN)]
    if not domains:
        return types
    rows = connection.execute(_BASE_TYPES, {"table": qualified_name(connection, table)})
    return types | {name: _base_type(types[name], *rest) for name, *rest in rows if name in domains}


def _base_type(reflected: Any, spelling: str, is_array: bool) -> TypeEngine[Any]:
    while isinstance(reflected, postgresql.DOMAIN | sa.ARRAY):
        reflected = reflected.item_type if isinstance(reflected, sa.ARRAY) else reflected.data_type
    base: Any = copy.copy(reflected)
    modifiers = re.search(r"\((\d+)(?:,(-?\d+))?\)", spelling)
    size, scale = (each and int(each) for each in modifiers.groups()) if modifiers else (None, None)
    if isinstance(base, sa.DateTime | sa.Time):
        kind = postgresql.TIME if isinstance(base, sa.Time) else postgresql.TIMESTAMP
        base = kind(timezone=spelling.endswith("with time zone"), precision=size)  # type: ignore[arg-type]
    elif spelling.startswith("numeric"):
        base.precision, base.scale = size, scale
    elif spelling.startswith(("character", "bit")):
        base.length = size
    return postgresql.ARRAY(base) if is_array else base


def null_by_default(connection: sa.Connection, table: sa.Table) -> set[str]:
    """The columns of a reflected table for which leaving them out is the same as giving NULL."""
    if table.name in sa.inspect(connection).get_view_names(connection.schema_for_object(table)):
        return set()  # A view's columns do not show the defaults of its table.
    defaulted = mysql_defaults(connection, table) if connection.dialect.name in MYSQL else {}
    return {c.name for c in table.columns if c.nullable and c.server_default is None and c.name not in defaulted}


def mysql_defaults(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    """The SQL of each column's default. SQLAlchemy does not reflect every expression."""
    query = sa.text(
        "SELECT column_name, column_default FROM information_schema.columns "
        "WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name AND column_default <> 'NULL'"
    )
    rows = connection.execute(query, {"schema": connection.schema_for_object(table), "name": table.name})
    return dict(rows.all())


def nullable_key_columns(connection: sa.Connection, table: sa.Table) -> set[str]:
    """The columns of a primary key in which SQLite would store NULL. It fills in only an INTEGER PRIMARY KEY."""
    if connection.dialect.name != "sqlite":
        return set()
    query = sa.text(
        """SELECT name FROM pragma_table_info(:name, :schema) WHERE pk AND NOT "notnull"
        AND EXISTS (SELECT 1 FROM pragma_index_list(:name, :schema) WHERE origin = 'pk')"""
    )
    return set(connection.scalars(query, _sqlite_place(connection, table)))


def sqlite_types(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    """Each column's type as it was declared, in capitals. Empty on other databases."""
    if connection.dialect.name != "sqlite":
        return {}
    query = sa.text("SELECT name, upper(type) FROM pragma_table_info(:name, :schema)")
    return dict(connection.execute(query, _sqlite_place(connection, table)).all())


def has_numeric_affinity(declared: str) -> bool:
    """SQLite's rule for a declared type. It gives a number's affinity even to STRING."""
    return "INT" in declared or not re.search("CHAR|CLOB|TEXT|BLOB|^ANY$|^$", declared)


def byte_limits(connection: sa.Connection, table: sa.Table) -> dict[str, int]:
    """The sizes of PostgreSQL's `name` and `"char"` columns."""
    query = sa.text(
        "SELECT attname, greatest(attlen - 1, 1) FROM pg_attribute WHERE attrelid = to_regclass(:table) "
        """AND atttypid IN ('name'::regtype, '"char"'::regtype)"""
    )
    return dict(connection.execute(query, {"table": qualified_name(connection, table)}).all())


def has_prefix_key(connection: sa.Connection, table: sa.Table) -> bool:
    """Whether a unique key of a MySQL table covers only the start of a column."""
    query = sa.text(
        "SELECT 1 FROM information_schema.statistics WHERE table_schema = COALESCE(:schema, DATABASE()) "
        "AND table_name = :name AND NOT non_unique AND sub_part IS NOT NULL"
    )
    return bool(connection.scalar(query, {"schema": connection.schema_for_object(table), "name": table.name}))


def _sqlite_place(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    return {"name": table.name, "schema": connection.schema_for_object(table) or "main"}
