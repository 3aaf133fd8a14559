"""Asks PostgreSQL's catalog for what SQLAlchemy's reflection leaves out."""

from __future__ import annotations

import copy
import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from batch_celery.items.sql.aliases import SqlType
from batch_celery.items.sql.dialects.names import qualified_name

# Follows each column's type through domains and arrays. Gives the column's name, the base type as in "numeric(12,2)",
# and whether there was an array on the way.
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
_LOOSE_COLLATIONS = sa.text(
    """SELECT attname, concat(typname, ' ', collname) FROM pg_attribute
    JOIN pg_type ON pg_type.oid = atttypid
    JOIN pg_collation ON pg_collation.oid = attcollation
    WHERE attrelid = to_regclass(:table) AND attnum > 0
    AND (NOT collisdeterministic OR typname IN ('citext', 'bpchar')
        OR typbasetype::regtype::text ~ 'citext|^character$')"""
)
# Crash recovery empties UNLOGGED tables and resets the server's statistics. A clean restart does neither.
# A replica has its own statistics, so a failover changes the time too.
_LAST_RESET = sa.text(
    """SELECT extract(epoch FROM stats_reset)::text FROM pg_stat_archiver WHERE EXISTS (
        SELECT FROM pg_class WHERE relpersistence = 'u'
        AND oid IN (SELECT relid FROM pg_partition_tree(to_regclass(:table)) UNION SELECT to_regclass(:table))
    )"""
)


def without_domains(connection: sa.Connection, table: sa.Table, types: dict[str, SqlType]) -> dict[str, SqlType]:
    """Replace each domain with its base type. Reflection loses that type's length, scale, zone and being an array."""
    domains = [name for name, each in types.items() if isinstance(getattr(each, "item_type", each), postgresql.DOMAIN)]
    if not domains:
        return types
    rows = connection.execute(_BASE_TYPES, {"table": qualified_name(connection, table)})
    return types | {name: _base_type(types[name], *rest) for name, *rest in rows if name in domains}


def _base_type(reflected: SqlType, spelling: str, is_array: bool) -> SqlType:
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


def byte_limits(connection: sa.Connection, table: sa.Table) -> dict[str, int]:
    """The sizes of the table's `name` and `"char"` columns."""
    query = sa.text(
        "SELECT attname, greatest(attlen - 1, 1) FROM pg_attribute WHERE attrelid = to_regclass(:table) "
        """AND atttypid IN ('name'::regtype, '"char"'::regtype)"""
    )
    return dict(connection.execute(query, {"table": qualified_name(connection, table)}).all())


def loose_collations(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    return dict(connection.execute(_LOOSE_COLLATIONS, {"table": qualified_name(connection, table)}).all())


def unlogged_since(connection: sa.Connection, table: sa.Table) -> str | None:
    """When the statistics were last reset, if the table or one of its own partitions is UNLOGGED."""
    last_reset: str | None = connection.scalar(_LAST_RESET, {"table": qualified_name(connection, table)})
    return last_reset
