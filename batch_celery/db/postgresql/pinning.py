"""Keeping one server connection behind a pooler, for a step that has changed its session.

A pooler takes its connection back whenever no transaction is open. So a pinned connection always has one open, and
begins the next in the message that ends the last. When it is closed, the pooler closes the server's connection too.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from batch_celery.db.error_codes import sqlstate_of
from batch_celery.db.sql_text import BLANK, COMMENT, ESCAPED_STRING, FLAGS, QUOTED_NAME, STRING, starting_with
from batch_celery.model.raising import contextmanager

if TYPE_CHECKING:
    from batch_celery.db.postgresql.driver import PostgreSQLDriver

_HOLD = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = 0"
_REFUSES_TRANSACTION = ("25001", "2D000")  # As VACUUM does, and a procedure that commits.
_BEGINS = starting_with("BEGIN|START")
_ENDS = re.compile(rf"{BLANK}(?:(COMMIT|END)|ROLLBACK|ABORT)(?:\s+(?:WORK|TRANSACTION))?{BLANK}(?:;{BLANK})*$", FLAGS)
_IS_BLANK = re.compile(rf"{BLANK}$", FLAGS)
# Up to a semicolon that is in no string, name, comment or function body.
_STATEMENT = re.compile(
    rf"(?:E{ESCAPED_STRING}|{STRING}|{QUOTED_NAME}|{COMMENT}|(\$\w*\$).*?\1"
    r"|BEGIN\s+ATOMIC\b.*?;\s*END\b|\w[\w$]*|[^;])*;?",
    FLAGS,
)


class Pin:
    def __init__(self, connection: PostgreSQLDriver) -> None:
        self._connection: PostgreSQLDriver = weakref.proxy(connection)
        self.is_taken = False
        self.has_transaction = False
        """Whether the open transaction is the caller's own, and not one that only keeps the connection pinned."""

    def take(self) -> None:
        if not self.is_taken:
            self.has_transaction = bool(self._connection.transaction_status())
            if not self.has_transaction:
                self._connection.send(self._connection.named(_HOLD))
            self.is_taken = True

    def run(self, script: str, execute: Callable[[str], object]) -> None:
        for text in _parts(script):
            if ending := _ENDS.match(text):
                (self.commit if ending[1] else self.rollback)()
            elif self.has_transaction:
                execute(text)
            elif _BEGINS.match(text):
                self._connection.send(f"ROLLBACK; {text}")
                self.has_transaction = True
            else:
                try:
                    with self.statement():
                        execute(text)
                except self._connection.failure as error:
                    if sqlstate_of(error) not in _REFUSES_TRANSACTION:
                        raise
                    self._connection.run_pinned_outside_transaction(text, partial(execute, text))
                    self.commit()

    @contextmanager
    def statement(self) -> Iterator[None]:
        """Make a statement commit by itself, unless the caller has begun a transaction."""
        if not self.is_taken or self.has_transaction:
            yield
            return
        self._end("ROLLBACK")  # A new transaction, so that now() is right.
        try:
            yield
            self.commit()
        except BaseException:
            with suppress(self._connection.failure):
                self.rollback()
            raise

    def commit(self) -> None:
        # A COMMIT that failed would leave no transaction open, so deferred constraints are checked before it.
        self._end("SET CONSTRAINTS ALL IMMEDIATE; COMMIT")

    def rollback(self) -> None:
        self._end("ROLLBACK")

    def _end(self, statement: str) -> None:
        self._connection.send(self._connection.named(f"{statement}; {_HOLD}"))
        self.has_transaction = False


def _parts(script: str) -> list[str]:
    """Split a script around the statements that begin or end a transaction, which would let go of the connection."""
    if ";" not in script:
        return [script]
    parts = [""]
    for statement in _STATEMENT.finditer(script):
        if _BEGINS.match(statement[0]) or _ENDS.match(statement[0]):
            parts += [statement[0], ""]
        else:
            parts[-1] += statement[0]
    return [script] if len(parts) == 1 else [part for part in parts if not _IS_BLANK.match(part)]
