"""The list in which the drivers note each statement that changes a session setting; see `recording`."""

from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa

Setting = list[Any]
"""A statement and its parameters. It is a list because it is stored in a checkpoint, as JSON."""

current: ContextVar[list[Setting] | None] = ContextVar("batch_settings_made", default=None)
"""None while nothing is being recorded."""


def record(statement: str, parameters: Any) -> None:
    if (made := current.get()) is not None:
        made.append([statement, list(parameters) if isinstance(parameters, tuple) else parameters])


def forget_failed(context: sa.engine.ExceptionContext) -> None:
    if (made := current.get()) and made[-1][0] == context.statement:
        made.pop()
