"""Finds the columns in which the database takes different texts for equal."""

import sqlalchemy as sa

from batch_celery.items.sql.catalog import qualified_name

_POSTGRESQL = sa.text(
    """SELECT attname, concat(typname, ' ', collname) FROM pg_attribute
    JOIN pg_type ON pg_type.oid = atttypid
    JOIN pg_collation ON pg_collation.oid = attcollation
    WHERE attrelid = to_regclass(:table) AND attnum > 0
    AND (NOT collisdeterministic OR typname IN ('citext', 'bpchar')
        OR typbasetype::regtype::text ~ 'citext|^character$')"""
)
# Even a binary collation ignores trailing spaces unless it is NO PAD, and CHAR drops them.
_MYSQL = sa.text(
    """SELECT column_name, IF(data_type = 'char' AND collation_name REGEXP 'nopad|0900', 'char', collation_name)
    FROM information_schema.columns WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name
    AND collation_name IS NOT NULL AND (data_type = 'char' OR collation_name NOT REGEXP '(nopad|0900)_bin$')"""
)
_SQLITE = sa.text(
    """SELECT part.name, upper(part.coll) FROM pragma_index_list(:name, :schema) AS list,
    pragma_index_xinfo(list.name, :schema) AS part
    WHERE list."unique" AND part.key AND part.name IS NOT NULL AND upper(part.coll) <> 'BINARY'"""
)


def loose_collations(connection: sa.Connection, table: sa.Table) -> dict[str, str]:
    """By column, the name of each comparison that ignores case, accents or trailing spaces."""
    schema = connection.schema_for_object(table)
    if connection.dialect.name == "postgresql":
        rows = connection.execute(_POSTGRESQL, {"table": qualified_name(connection, table)})
    elif connection.dialect.name == "sqlite":
        rows = connection.execute(_SQLITE, {"name": table.name, "schema": schema or "main"})
    else:
        rows = connection.execute(_MYSQL, {"name": table.name, "schema": schema})
    return dict(rows.all())
