"""PostgreSQL."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from batch_celery.db.dialects.base import Dialect, DriverModule, Limits
from batch_celery.db.drivers.setting_log import Setting
from batch_celery.db.postgresql import encodings, settings, urls
from batch_celery.db.postgresql.diagnostics import PostgreSQLDiagnostics
from batch_celery.db.postgresql.errors import PostgreSQLErrors

_SCHEMA_LOCK = 0x6261_7463_685F_6365  # "batch_ce" in ASCII.


class PostgreSQL(Dialect):
    title = "PostgreSQL"
    names = ("postgresql",)
    aliases = ("postgres",)
    drivers = (
        DriverModule("psycopg", "batch_celery.db.postgresql.psycopg_driver", "psycopg", "psycopg"),
        DriverModule("psycopg2", "batch_celery.db.postgresql.psycopg2_driver", "psycopg2", "psycopg2"),
    )
    extra = "postgres"
    errors = PostgreSQLErrors()
    diagnostics = PostgreSQLDiagnostics()

    has_notifications = True
    can_select_and_update_at_once = True

    now_sql = "statement_timestamp()"
    now_plus_seconds_sql = "(statement_timestamp() + make_interval(secs => {0}))"
    seconds_between_sql = "date_part('epoch', {1} - {0})"
    position_in_sql = "strpos({0}, {1})"
    session_is_gone_sql = "{0} IS NOT NULL AND NOT EXISTS (SELECT 1 FROM pg_stat_get_activity({0}))"

    uptime_query = "SELECT extract(epoch FROM now() - pg_postmaster_start_time())"
    lock_schema = f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})"

    def normalize_url(self, url: sa.URL, setting: str) -> sa.URL:
        return urls.normalize(url, setting)

    def limits(self, connection: sa.Connection, lock_wait: int | None, idle: int | None) -> Limits:
        wanted = {"lock_timeout": lock_wait, "idle_in_transaction_session_timeout": idle}
        return Limits([f"SET LOCAL {name} = '{seconds}s'" for name, seconds in wanted.items() if seconds])

    def upsert(self, table: sa.Table, row: dict[str, Any], key: list[str], update: dict[str, Any]) -> sa.Insert:
        return postgresql.insert(table).values(row).on_conflict_do_update(index_elements=key, set_=update)

    def notify_statement(self, channel: str) -> str:
        return f"NOTIFY {channel}"

    def with_notification(self, insert: sa.Insert, channel: str) -> sa.Insert:
        return insert.returning(sa.func.pg_notify(channel, ""))

    def insert_many(
        self, connection: sa.Connection, table: sa.Table, shared: dict[str, Any], columns: dict[str, Sequence[Any]]
    ) -> None:
        # A cast to VARCHAR(n) would cut a long value short, and not refuse it.
        types = {each.name: sa.Text() if isinstance(each.type, sa.String) else each.type for each in table.c}
        arrays = [sa.cast(list(values), postgresql.ARRAY(types[name])) for name, values in columns.items()]
        rows = sa.func.unnest(*arrays).table_valued(*columns, with_ordinality="place").render_derived()
        constants = [sa.cast(value, types[name]) for name, value in shared.items()]
        query = sa.select(*constants, *(rows.c[name] for name in columns)).order_by(rows.c.place)
        connection.execute(table.insert().from_select([*shared, *columns], query))

    def encodable(self, connection: sa.Connection, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return encodings.encodable(connection, rows)

    def with_values(self, connection: sa.Connection, setting: Setting) -> list[Setting]:
        return settings.with_values(connection, setting)

    def check_deferred(self, connection: sa.Connection, known: list[Any]) -> None:
        connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
        connection.exec_driver_sql("SET CONSTRAINTS ALL DEFERRED")
