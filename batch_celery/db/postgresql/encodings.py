"""Storing text in a PostgreSQL database whose encoding is not UTF-8."""

import codecs
from typing import Any

import sqlalchemy as sa


def encodable(connection: sa.Connection, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Escape the characters that the database cannot store. An item may have been skipped for having one."""
    raw: Any = connection.connection.dbapi_connection
    server = raw.info.parameter_status("server_encoding")
    client = getattr(raw.info, "encoding", None) or _psycopg2_codec(raw)
    for encoding in {client, _codec(server)} - {"utf-8"}:
        rows = [{name: _escaped(value, encoding) for name, value in row.items()} for row in rows]
    return rows


def _psycopg2_codec(raw: Any) -> str:
    from psycopg2.extensions import encodings  # type: ignore[import-untyped]

    return codecs.lookup(encodings[raw.encoding]).name


def _codec(name: str) -> str:
    try:
        return "utf-8" if name == "SQL_ASCII" else codecs.lookup(name.replace("WIN", "CP")).name
    except LookupError:
        return "ascii"


def _escaped(value: Any, encoding: str) -> Any:
    return value.encode(encoding, "backslashreplace").decode(encoding) if isinstance(value, str) else value
