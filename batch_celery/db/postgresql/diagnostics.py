"""Asking PostgreSQL why work is held up."""

from collections.abc import Sequence

import sqlalchemy as sa

from batch_celery.db.diagnostics import Diagnostics, LockHolder, Writability, holders_from
from batch_celery.db.drivers.remote import RemoteDriver

# A prepared transaction holds locks without a session, and has the process id 0.
_BLOCKERS = sa.text("""
    SELECT DISTINCT blocker.pid AS session, holder.usename AS login, holder.application_name AS program
    FROM pg_stat_activity waiter
    CROSS JOIN LATERAL unnest(pg_blocking_pids(waiter.pid)) blocker(pid)
    LEFT JOIN pg_stat_activity holder ON holder.pid = blocker.pid
    WHERE starts_with(replace(waiter.application_name, ' ', ''), :tag) AND waiter.wait_event_type = 'Lock'
    ORDER BY 1""")
# Locks that are not yet granted count too, since later requests queue behind them.
_TABLE_LOCKS = """
    SELECT DISTINCT pid, usename, application_name FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND relation IN (SELECT to_regclass(name) FROM unnest(%s::text[]) name) AND mode = ANY(%s) ORDER BY 1"""
_AGAINST_READS = ["AccessExclusiveLock"]
_AGAINST_WRITES = [*_AGAINST_READS, "ExclusiveLock", "ShareRowExclusiveLock", "ShareLock"]
_READ_ONLY = """
    SELECT pg_is_in_recovery() OR setting = 'on', source IN ('user', 'database user', 'client')
    FROM pg_settings WHERE name = 'default_transaction_read_only'"""


class PostgreSQLDiagnostics(Diagnostics):
    def awaited_lock(self, connection: sa.Connection, tag: str) -> list[LockHolder] | None:
        return holders_from(connection, _BLOCKERS, tag)

    def table_lock(self, driver: RemoteDriver, tables: Sequence[str], *, writing: bool) -> list[LockHolder] | None:
        modes = _AGAINST_WRITES if writing else _AGAINST_READS
        return [LockHolder(*row) for row in driver.rows(_TABLE_LOCKS, list(tables), modes)] or None

    def writability(self, driver: RemoteDriver) -> Writability:
        return Writability(*driver.rows(_READ_ONLY)[0])
