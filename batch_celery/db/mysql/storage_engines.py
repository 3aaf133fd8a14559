"""Refuses a MySQL table that cannot roll back. Each failed or repeated chunk would leave its rows in it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.db import sql_text
from batch_celery.errors import StepError

_ENGINE = sa.text(
    "SELECT t.table_schema, t.table_type, t.engine, e.transactions FROM information_schema.tables t "
    "LEFT JOIN information_schema.engines e ON e.engine = t.engine "
    "WHERE t.table_schema = COALESCE(:schema, DATABASE()) AND t.table_name = :name AND t.table_type <> 'TEMPORARY'"
)
_VIEW = sa.text(
    "SELECT view_definition FROM information_schema.views WHERE table_schema = :schema AND table_name = :name"
)
_TRIGGERS = sa.text(
    "SELECT action_statement FROM information_schema.triggers WHERE event_object_schema = :schema "
    "AND event_object_table = :name AND (event_manipulation = 'DELETE') = :deletes"
)

_NAME = r"`(?:[^`]|``)+`|[\w$]+"
# The server stores a view with every table written as `schema`.`name`.
_IN_VIEW = re.compile(r"(`(?:[^`]|``)+`)\.(`(?:[^`]|``)+`)")
_WRITE = re.compile(
    r"\s*\b(INSERT|REPLACE|(?<!KEY )UPDATE|DELETE)(?:\s+(?:LOW_PRIORITY|HIGH_PRIORITY|DELAYED|QUICK|IGNORE|INTO|FROM))*"
    rf"\s+(?:({_NAME})\.)?({_NAME})",
    re.IGNORECASE,
)
_TEXT_OR_COMMENT = re.compile(rf"{sql_text.ESCAPED_STRING}|/\*.*?\*/|(?:-- |#)[^\n]*", re.DOTALL)


class _Write(NamedTuple):
    schema: str | None
    name: str
    deletes: bool = False


def require_rollback(connection: sa.Connection, table: sa.Table) -> None:
    """Raise `StepError` if an insert or update would reach a table without transactions, by view or trigger too."""
    _check(connection, _Write(connection.schema_for_object(table), table.name))


def guard(connection: sa.Connection) -> None:
    """From now on, check each table in the same way before the connection first writes to it."""
    checked: set[_Write] = set()

    def before_statement(_: Any, cursor: Any, statement: str, *rest: Any) -> None:
        found = _WRITE.match(_TEXT_OR_COMMENT.sub(" ", statement[:2000]))
        if found and (write := _write_of(found, None)) not in checked:
            _check(connection, write)
            checked.add(write)

    sa.event.listen(connection, "before_cursor_execute", before_statement)


def _check(connection: sa.Connection, first: _Write) -> None:
    writes = [first]
    for write in writes:
        if (table := connection.execute(_ENGINE, write._asdict()).first()) is None:
            continue
        schema, kind, engine, transactions = table
        if transactions == "NO":
            reached = "" if write is first else f", which a write to {first.name!r} reaches,"
            raise StepError(
                f"Table {write.name!r}{reached} uses the {engine} engine, which cannot roll back. A chunk that fails "
                f"would be written twice. Run ALTER TABLE {connection.dialect.identifier_preparer.quote(write.name)} "
                "ENGINE=InnoDB, then restart."
            )
        following = _reached(connection, write._replace(schema=schema), is_view=kind == "VIEW")
        writes += [each for each in dict.fromkeys(following) if each not in writes]


def _reached(connection: sa.Connection, write: _Write, *, is_view: bool) -> Iterator[_Write]:
    """The tables of a view, or those that triggers write to. The server shows only what the user may see."""
    for sql in connection.scalars(_VIEW if is_view else _TRIGGERS, write._asdict()).all():
        if is_view:
            for schema, name in _IN_VIEW.findall(sql or ""):
                yield _Write(_unquoted(schema), _unquoted(name), write.deletes)
        else:
            for found in _WRITE.finditer(_TEXT_OR_COMMENT.sub(" ", sql or "")):
                yield _write_of(found, write.schema)


def _write_of(found: re.Match[str], default_schema: str | None) -> _Write:
    verb, schema, name = found.groups()
    return _Write(_unquoted(schema) if schema else default_schema, _unquoted(name), verb.upper() == "DELETE")


def _unquoted(name: str) -> str:
    return name[1:-1].replace("``", "`") if name.startswith("`") else name
