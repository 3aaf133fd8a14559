"""The settings that a step makes in its session, as statements that make them again in another one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import sqlalchemy as sa

_made: ContextVar[list[list[Any]] | None] = ContextVar("batch_settings_made", default=None)

_SET_CONFIG = re.compile(r"set_config\s*\(\s*(?:'([\w.]+)'|%\((\w+)\)s)?", re.I)
_ALL_LOCAL = re.compile(r"(?!.*false).*,\s*true\s*\)", re.I | re.S)
_USER_VARIABLES = re.compile(r"(?:^\s*SET|,)\s*(@?[\w$.@]+)\s*:?=", re.I)


@contextmanager
def recording_settings() -> Iterator[list[list[Any]]]:
    """Collect the statements that change settings, each with its parameters."""
    made: list[list[Any]] = []
    token = _made.set(made)
    try:
        yield made
    finally:
        _made.reset(token)


def record(statement: str, parameters: Any) -> None:
    if (made := _made.get()) is not None:
        made.append([statement, list(parameters) if isinstance(parameters, tuple) else parameters])


def forget_failed(context: sa.engine.ExceptionContext) -> None:
    if (made := _made.get()) and made[-1][0] == context.statement:
        made.pop()


def with_values(connection: sa.Connection, made: list[list[Any]]) -> list[list[Any]]:
    """Put values in the place of expressions. Run again, one could give another value, or write a second time."""
    fixed = []
    for statement, parameters in made:
        if connection.dialect.name == "postgresql":
            names = [name or (key and parameters[key]) for name, key in _SET_CONFIG.findall(statement)]
            if not names or not all(names) or ";" in statement.rstrip("; \n"):
                fixed.append([statement, parameters])
            elif not _ALL_LOCAL.match(statement):
                for name in names:
                    value = connection.exec_driver_sql("SELECT current_setting(%s, true)", (name,)).scalar()
                    fixed.append(["SELECT pg_catalog.set_config(%s, %s, false)", [name, value]])
            continue
        names = _USER_VARIABLES.findall(statement)
        own = [name for name in names if name.startswith("@") and not name.startswith("@@")]
        if not own or own != names:
            fixed.append([statement, parameters])
        for name in own:
            fixed.append([f"SET {name} = %s", [connection.exec_driver_sql(f"SELECT {name} LIMIT 1").scalar()]])
    return fixed
