"""Column types and expressions that mean the same on every database."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from batch_celery.db.dialects import BY_NAME, DIALECTS, Dialect, dialect_of
from batch_celery.db.dialects import MYSQL as MYSQL

# Migration 0001 imports ID, LONG_TEXT, MYSQL and TABLE_OPTIONS, so their values for these databases must never change.
ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), *MYSQL)

# SQLite must not reuse the ids of purged rows, and MySQL must not compare names without regard to case.
TABLE_OPTIONS: dict[str, Any] = {"sqlite_autoincrement": True} | {
    f"{dialect}_{option}": value
    for dialect in MYSQL
    for option, value in {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}.items()
}


class Timestamp(sa.TypeDecorator[datetime]):
    """An instant in UTC."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.types.TypeEngine[Any]:
        return BY_NAME.get(dialect.name, Dialect).timestamp_type

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class now(FunctionElement[datetime]):
    """The database's clock, optionally plus some seconds."""

    type = Timestamp()
    inherit_cache = True


class seconds_between(FunctionElement[float]):
    """The seconds from one timestamp to another."""

    type = sa.Double()
    inherit_cache = True


class position_in(FunctionElement[int]):
    """Where in its first argument the second starts, or 0."""

    type = sa.Integer()
    inherit_cache = True


def _renderer(templates: dict[int, str]) -> Callable[..., str]:
    """Renders a SQL function from `templates`, which are keyed by the number of arguments."""

    def render(element: FunctionElement[Any], compiler: SQLCompiler, **options: Any) -> str:
        arguments = [compiler.process(clause, **options) for clause in element.clauses]
        # This doubles each % for the drivers that need that.
        template: str = compiler.post_process_text(templates[len(arguments)])  # type: ignore[no-untyped-call]
        return template.format(*arguments)

    return render


for _dialect in DIALECTS:
    compiles(now, *_dialect.names)(_renderer({0: _dialect.now_sql, 1: _dialect.now_plus_seconds_sql}))
    compiles(seconds_between, *_dialect.names)(_renderer({2: _dialect.seconds_between_sql}))
    compiles(position_in, *_dialect.names)(_renderer({2: _dialect.position_in_sql}))


AnyRow = sa.Row[*tuple[Any, ...]]
"""A row of any number of columns."""


def clock(connection: sa.Connection) -> datetime:
    return connection.execute(sa.select(now())).scalar_one()


def new_id(result: sa.CursorResult[Any]) -> int:
    assert result.inserted_primary_key is not None
    return int(result.inserted_primary_key[0])


def upsert(
    connection: sa.Connection, table: sa.Table, key: dict[str, Any], insert: dict[str, Any], **update: Any
) -> None:
    """Insert a row or, if its unique `key` is taken, update that one. Either way the row is locked afterwards."""
    # An update that changes nothing still takes the row's lock.
    update = update or dict([next(iter(key.items()))])
    connection.execute(dialect_of(connection).upsert(table, key | insert, list(key), update))
