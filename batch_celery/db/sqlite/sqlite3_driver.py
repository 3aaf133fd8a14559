"""sqlite3's connection."""

import sqlite3
import time
from collections.abc import Iterator
from typing import Any, Self

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from batch_celery.db.dialects.sqlite import SQLite
from batch_celery.db.drivers.base import Driver, Routines
from batch_celery.db.drivers.unread import OpenCursors, Resumable
from batch_celery.db.error_codes import ROLLED_BACK
from batch_celery.model.raising import contextmanager

# The pragmas that can change what our statements mean, or whether they succeed.
_PRAGMAS = ("query_only", "busy_timeout", "count_changes", "full_column_names", "reverse_unordered_selects")


class _ObservedCursor(Resumable, sqlite3.Cursor):
    connection: "Connection"

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        self.connection.note(sql, parameters)
        super().execute(sql, parameters)
        if self.description:
            self.connection.reads.add(self)
        return self

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        self.connection.note(script)
        return super().executescript(script)


class Connection(sqlite3.Connection, Driver):
    @classmethod
    def default_arguments(cls) -> dict[str, object]:
        return {"timeout": SQLite.write_lock_wait, "factory": cls}

    @classmethod
    def prepare_engine(cls, engine: sa.Engine) -> None:
        sa.event.listen(engine, "connect", lambda raw, _: raw.set_up())
        if engine.url.query.get("mode") != "ro":
            sa.event.listen(engine, "connect", lambda raw, _: raw.switch_to_wal())
        sa.event.listen(engine, "handle_error", _note_rollback)

    def set_up(self) -> None:
        self.routines, self.reads = Routines(), OpenCursors()
        self._pragma("foreign_keys = ON")
        self._usual = {name: self._pragma(name) for name in _PRAGMAS}

    def switch_to_wal(self) -> None:
        deadline = time.monotonic() + 3 * SQLite.write_lock_wait
        while True:
            try:
                self._pragma("journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # Processes that race to switch a new file to WAL are turned away at once, despite the time-out.
                if not SQLite.errors.is_contention(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def cursor(self, factory: Any = None) -> Any:
        return super().cursor(factory or (_ObservedCursor if self.lent else sqlite3.Cursor))

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        return self.cursor().executescript(script)

    def begin_statement(self) -> str:
        # An unfinished read holds a snapshot. If another process has written since, BEGIN could never get the write
        # lock.
        self.reads.set_aside()
        return "BEGIN IMMEDIATE"

    def has_transaction(self) -> bool:
        return self.in_transaction

    def take_back(self) -> bool:
        self.reads = OpenCursors()
        return super().take_back()

    @contextmanager
    def usual_settings(self) -> Iterator[None]:
        found = {name: self._pragma(name) for name in _PRAGMAS} if self.altered else {}
        changed = {name: value for name, value in found.items() if value != self._usual[name]}
        for name in changed:
            self._pragma(f"{name} = {self._usual[name]}")
        try:
            yield
        finally:
            for name, value in changed.items():
                self._pragma(f"{name} = {value}")

    def _pragma(self, text: str) -> Any:
        rows = super().cursor().execute(f"PRAGMA {text}").fetchall()
        return rows[0][0] if rows else None


def _note_rollback(context: sa.engine.ExceptionContext) -> None:
    """Mark a rejection that ended the whole transaction, as RAISE(ROLLBACK) and ON CONFLICT ROLLBACK do."""
    if isinstance(context.sqlalchemy_exception, IntegrityError) and context.connection is not None:
        raw: Any = context.connection.connection.dbapi_connection
        setattr(context.original_exception, ROLLED_BACK, not raw.in_transaction)
