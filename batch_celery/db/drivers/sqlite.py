"""sqlite3's connection."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from batch_celery.db.drivers.base import Driver, Routines
from batch_celery.db.drivers.unread import OpenCursors, Resumable
from batch_celery.db.faults import is_contention

WAIT = 2.0
"""For how many seconds one statement waits for the write lock."""

# The pragmas that can change what our statements mean, or whether they succeed.
_PRAGMAS = ("query_only", "busy_timeout", "count_changes", "full_column_names", "reverse_unordered_selects")


class _Noting(Resumable, sqlite3.Cursor):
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
    def set_up(self) -> None:
        self.routines, self.reads = Routines(), OpenCursors()
        self._pragma("foreign_keys = ON")
        self._usual = {name: self._pragma(name) for name in _PRAGMAS}
        deadline = time.monotonic() + 3 * WAIT
        while True:
            try:
                self._pragma("journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # Processes that race to switch a new file to WAL are turned away at once, despite the time-out.
                if not is_contention(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def cursor(self, factory: Any = None) -> Any:
        return super().cursor(factory or (_Noting if self.lent else sqlite3.Cursor))

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        return self.cursor().executescript(script)

    def begin_statement(self) -> str:
        # An unfinished read holds a snapshot. Once another process has written, that could never get the write lock.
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
