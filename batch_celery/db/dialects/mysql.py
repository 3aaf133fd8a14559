"""MariaDB and MySQL."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from batch_celery.db.dialects.base import Dialect, DriverModule, Limits
from batch_celery.db.drivers.setting_log import Setting
from batch_celery.db.mysql import settings, storage_engines, urls
from batch_celery.db.mysql.diagnostics import MySQLDiagnostics
from batch_celery.db.mysql.errors import MySQLErrors
from batch_celery.db.mysql.syntax import SYNTAX

_SCHEMA_LOCK = "CONCAT('batch_celery:', MD5(DATABASE()))"
_USUAL_LIMITS = {"innodb_lock_wait_timeout": settings.LOCK_WAIT, "idle_transaction_timeout": "DEFAULT"}


class MySQL(Dialect):
    title = "MySQL"
    names = ("mysql", "mariadb")
    aliases = ("mysql2",)
    # PyMySQL comes first, since a program that has both may rely on its exceptions and its options.
    drivers = (
        DriverModule("pymysql", "batch_celery.db.mysql.pymysql_driver", "PyMySQL", "pymysql"),
        DriverModule("mysqldb", "batch_celery.db.mysql.mysqlclient_driver", "mysqlclient", "MySQLdb"),
    )
    extra = "mysql"
    errors = MySQLErrors()
    diagnostics = MySQLDiagnostics()

    streaming_blocks_connection = True

    syntax = SYNTAX
    timestamp_type = mysql.DATETIME(fsp=6)
    long_text_type = mysql.LONGTEXT()

    now_sql = "UTC_TIMESTAMP(6)"
    now_plus_seconds_sql = "(UTC_TIMESTAMP(6) + INTERVAL ROUND({0} * 1000000) MICROSECOND)"
    seconds_between_sql = "(TIMESTAMPDIFF(MICROSECOND, {0}, {1}) / 1e6)"

    uptime_query = "SHOW GLOBAL STATUS LIKE 'Uptime'"
    lock_schema = f"SELECT GET_LOCK({_SCHEMA_LOCK}, 3600)"
    unlock_schema = f"SELECT RELEASE_LOCK({_SCHEMA_LOCK})"

    def normalize_url(self, url: sa.URL, setting: str) -> sa.URL:
        return urls.normalize(url, setting)

    def limits(self, connection: sa.Connection, lock_wait: int | None, idle: int | None) -> Limits:
        wanted = {"innodb_lock_wait_timeout": lock_wait} if lock_wait else {}
        if idle and getattr(connection.dialect, "is_mariadb", False):  # MySQL has no such limit.
            wanted["idle_transaction_timeout"] = idle
        if not wanted:
            return Limits()
        usual = {name: _USUAL_LIMITS[name] for name in wanted}
        return Limits([settings.set_session(wanted)], [settings.set_session(usual)])

    def is_in_autocommit(self, raw: Any) -> bool:
        return bool(raw.get_autocommit())

    def upsert(self, table: sa.Table, row: dict[str, Any], key: list[str], update: dict[str, Any]) -> sa.Insert:
        return mysql.insert(table).values(row).on_duplicate_key_update(update)

    def with_values(self, connection: sa.Connection, setting: Setting) -> list[Setting]:
        return settings.with_values(connection, setting)

    def require_rollback(self, connection: sa.Connection, table: sa.Table) -> None:
        storage_engines.require_rollback(connection, table)

    def guard_writes(self, connection: sa.Connection) -> None:
        storage_engines.guard(connection)
