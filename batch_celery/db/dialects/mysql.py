"""MariaDB and MySQL."""

import sqlalchemy as sa

from batch_celery.db import sql_text
from batch_celery.db.dialects.base import Dialect
from batch_celery.db.mysql import storage_engines

_COMMITS_IMPLICITLY = (
    r"BEGIN(?!\s+NOT)|(?:CREATE|DROP)(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY)|ALTER|RENAME|TRUNCATE|LOCK|GRANT"
)


class MySQL(Dialect):
    names = ("mysql", "mariadb")
    _ends_transaction = sql_text.starting_with(f"{sql_text.ENDS_TRANSACTION}|{_COMMITS_IMPLICITLY}")

    def require_rollback(self, connection: sa.Connection, table: sa.Table) -> None:
        storage_engines.require_rollback(connection, table)

    def guard_writes(self, connection: sa.Connection) -> None:
        storage_engines.guard(connection)
