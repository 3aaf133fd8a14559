"""Asking MariaDB or MySQL why work is held up."""

from collections.abc import Sequence

import sqlalchemy as sa

from batch_celery.db.diagnostics import Diagnostics, LockHolder, Writability, holders_from
from batch_celery.db.drivers.remote import RemoteDriver
from batch_celery.db.mysql.errors import MySQLErrors

# This needs the PROCESS privilege.
_ROW_LOCK_HOLDERS = sa.text("""
    SELECT DISTINCT holder.trx_mysql_thread_id AS session, process.user AS login, NULL AS program
    FROM information_schema.innodb_lock_waits waits
    JOIN information_schema.innodb_trx waiter ON waiter.trx_id = waits.requesting_trx_id
    JOIN information_schema.innodb_trx holder ON holder.trx_id = waits.blocking_trx_id
    LEFT JOIN information_schema.processlist process ON process.id = holder.trx_mysql_thread_id
    WHERE IS_USED_LOCK(CONCAT(:tag, waiter.trx_mysql_thread_id)) = waiter.trx_mysql_thread_id
    ORDER BY 1""")
_WAITS_FOR_OTHER_LOCK = sa.text("""
    SELECT id FROM information_schema.processlist
    WHERE (state LIKE 'Waiting for%lock' OR state = 'User lock') AND IS_USED_LOCK(CONCAT(:tag, id)) = id""")
_READ_ONLY = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('read_only', 'tx_read_only', 'transaction_read_only')"


class MySQLDiagnostics(Diagnostics):
    def awaited_lock(self, connection: sa.Connection, tag: str) -> list[LockHolder] | None:
        if connection.execute(_WAITS_FOR_OTHER_LOCK, {"tag": tag}).first():
            return []
        return holders_from(connection, _ROW_LOCK_HOLDERS, tag)

    def table_lock(self, driver: RemoteDriver, tables: Sequence[str], *, writing: bool) -> list[LockHolder] | None:
        # MariaDB lists table locks only with a plugin, so this tries to take one, without waiting.
        driver.rows("SET lock_wait_timeout = 0")
        try:
            driver.rows(f"SELECT 1 FROM {', '.join(tables)} WHERE FALSE{' FOR UPDATE' if writing else ''}")
        except driver.failure as error:
            return [] if MySQLErrors().is_contention(error) else None
        return None

    def writability(self, driver: RemoteDriver) -> Writability:
        return Writability(any(value != "OFF" for _, value in driver.rows(_READ_ONLY)))
