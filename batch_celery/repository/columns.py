"""Column types and expressions that mean the same on every database."""

import dataclasses
import json
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from batch_celery.db.dialects import MYSQL as MYSQL
from batch_celery.model.results import Failure, Outcome
from batch_celery.model.status import Status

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
        return mysql.DATETIME(fsp=6) if dialect.name in MYSQL else sa.DateTime(timezone=True)

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Json(sa.TypeDecorator[Any]):
    """The library's own JSON, kept as text because PostgreSQL's jsonb refuses some strings."""

    impl = sa.Text
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.types.TypeEngine[Any]:
        return mysql.LONGTEXT() if dialect.name in MYSQL else sa.Text()

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"), default=dataclasses.asdict)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else self.revive(json.loads(value))

    @staticmethod
    def revive(plain: Any) -> Any:
        return plain


class FailureJson(Json):
    cache_ok = True

    @staticmethod
    def revive(plain: Any) -> Failure:
        return Failure(**plain)


class OutcomeJson(Json):
    cache_ok = True

    @staticmethod
    def revive(plain: Any) -> Outcome:
        return Outcome(Status(plain["status"]), plain["exit_code"], plain["error"] and Failure(**plain["error"]))


class now(FunctionElement[datetime]):
    """The database's clock, optionally plus some seconds."""

    type = Timestamp()
    inherit_cache = True


def _clock(plain: str, shifted: str) -> Any:
    def render(element: now, compiler: Any, **options: Any) -> str:
        template = compiler.post_process_text(shifted if len(element.clauses) else plain)
        return str(template.format(compiler.process(element.clauses, **options)))

    return render


compiles(now, "postgresql")(_clock("statement_timestamp()", "(statement_timestamp() + make_interval(secs => {}))"))
compiles(now, *MYSQL)(_clock("UTC_TIMESTAMP(6)", "(UTC_TIMESTAMP(6) + INTERVAL ROUND({} * 1000000) MICROSECOND)"))
compiles(now, "sqlite")(
    _clock("strftime('%Y-%m-%d %H:%M:%f000', 'now')", "strftime('%Y-%m-%d %H:%M:%f000', 'now', {} || ' seconds')")
)


def new_id(result: sa.CursorResult[Any]) -> int:
    assert result.inserted_primary_key is not None
    return int(result.inserted_primary_key[0])


def upsert(
    connection: sa.Connection, table: sa.Table, key: dict[str, Any], insert: dict[str, Any], **update: Any
) -> None:
    """Insert a row or, if its unique `key` is taken, update that one. Either way the row is locked afterwards."""
    update = update or dict([next(iter(key.items()))])
    if connection.dialect.name in MYSQL:
        connection.execute(mysql.insert(table).values(key | insert).on_duplicate_key_update(update))
    else:
        module = postgresql if connection.dialect.name == "postgresql" else sqlite
        statement = module.insert(table).values(key | insert)
        connection.execute(statement.on_conflict_do_update(index_elements=list(key), set_=update))
