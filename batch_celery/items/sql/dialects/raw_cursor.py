"""Sends a statement's rows through the driver's own cursor, with SQLAlchemy's usual errors, events and logging."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext

_SEND = "batch_send"


def compile_insert(connection: sa.Connection, insert: sa.Insert, keys: Sequence[str] | None = None) -> str:
    """The SQL that the driver would get for rows with these keys."""
    translation = connection.get_execution_options().get("schema_translate_map")
    options = {"schema_translate_map": translation, "render_schema_translate": True} if translation else {}
    return insert.inline().compile(connection, column_keys=keys, **options).string


def run(connection: sa.Connection, statement: str, send: Callable[[Any, str], object]) -> None:
    """Have SQLAlchemy call `send(cursor, statement)` in place of `cursor.execute`."""
    if not sa.event.contains(connection.dialect, "do_execute", _execute):
        sa.event.listen(connection.dialect, "do_execute", _execute)
    # An engine may have the option `no_parameters`, with which SQLAlchemy would pass the listener by.
    connection.exec_driver_sql(statement, execution_options={_SEND: send, "no_parameters": False})


def _execute(cursor: Any, statement: str, parameters: object, context: DefaultExecutionContext | None) -> bool | None:
    """Returns True to tell SQLAlchemy that the statement has been run."""
    if context is None or (send := context.execution_options.get(_SEND)) is None:
        return None
    send(cursor, statement)
    return True
