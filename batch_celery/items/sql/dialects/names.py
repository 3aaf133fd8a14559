"""Spells the name of a table or sequence for SQL that is written as text."""

import sqlalchemy as sa


def qualified_name(connection: sa.Connection, item: sa.Table | sa.Sequence) -> str:
    """The quoted name with its schema, as the server reads it."""
    parts = filter(None, (connection.schema_for_object(item), item.name))
    return ".".join(map(connection.dialect.identifier_preparer.quote, parts)).replace("%%", "%")
