"""psycopg 3's `StatementQueue`, on libpq's pipeline mode.

psycopg's own `pipeline()` needs a cursor for each statement, and costs more in Python than a round trip on a fast
network.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import sqlalchemy as sa
from psycopg import errors, generators, pq
from psycopg.adapt import PyFormat, Transformer
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from batch_celery.db.drivers.queues import Request

if TYPE_CHECKING:
    from batch_celery.db.postgresql.psycopg_driver import Connection

_FAILED, _SKIPPED = pq.ExecStatus.FATAL_ERROR, pq.ExecStatus.PIPELINE_ABORTED
# Plain SQL has no other way to raise an error. The comment is for whoever finds that error in the server's log.
_NEEDS_ROW = (
    "/* It divides by zero on purpose if no row matches, so that the COMMIT after it does not run. */ "
    "WITH matched AS ({}) SELECT matched.*, counted.one "
    "FROM (SELECT 1 / count(*) AS one FROM matched) counted LEFT JOIN matched ON true"
)


class _Entry(NamedTuple):
    statement: str
    values: Sequence[Any] | None
    """Already encoded. None for a command, which is not worth preparing."""
    request: Request
    if_no_row: Callable[[], Exception] | None = None


class PipelineQueue:
    dialect: sa.Dialect = PGDialect_psycopg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]

    def __init__(self, connection: Connection) -> None:
        self._connection: Connection = weakref.proxy(connection)
        self._transformer = Transformer(self._connection)
        self.entries: list[_Entry] = []
        self.prepared: dict[str, bytes] = {}
        """The name of each statement that the session has prepared."""
        self._numbers = itertools.count()

    def add(self, statement: str, values: Sequence[object], if_no_row: Callable[[], Exception] | None) -> Request:
        # As text and without types, so that one prepared statement serves for all values.
        encoded = self._transformer.dump_sequence(values, [PyFormat.TEXT] * len(values))
        text = statement if if_no_row is None else _NEEDS_ROW.format(statement)
        self.entries.append(_Entry(text, encoded, request := Request(), if_no_row))
        return request

    def add_command(self, script: str) -> Request:
        if script.startswith("BEGIN"):
            script = self._connection.named(script)
        entries = [_Entry(statement, None, Request()) for statement in script.split(";")]
        self.entries += entries
        return entries[0].request

    def flush(self) -> None:
        connection = self._connection
        entries, self.entries = self.entries, []
        if not entries:
            return

        def exchange(_: object = None) -> None:
            with connection.lock:
                self._exchange(entries)

        if connection.transaction_status() or entries[0].statement.startswith("BEGIN"):
            exchange()
        else:
            connection.run_alone(entries[0].statement, exchange)

    def flush_under_lock(self) -> None:
        """For a caller that has the connection's lock, and so is about to use it."""
        entries, self.entries = self.entries, []
        self._exchange(entries)

    def _exchange(self, entries: list[_Entry]) -> None:
        # A single statement may be outside a transaction. Its commit can then fail after it has answered, and in a
        # pipeline, libpq 16.0 loses its place over that error.
        run = self._run_one if len(entries) == 1 else self._run_in_pipeline
        try:
            failure = self._connection.wait(run(entries))
        except BaseException:
            self._connection.pgconn.finish()  # Answers are unread, and the next statement would get them.
            raise
        if failure is not None:
            raise failure

    def _run_one(self, entries: list[_Entry]) -> Generator[Any, Any, Exception | None]:
        """Returns the statement's error."""
        for entry, name in self._send(entries):
            results = yield from generators.execute(self._connection.pgconn)
            if (failure := self._take(entry, name, results)) is not None:
                return failure
        return None

    def _run_in_pipeline(self, entries: list[_Entry]) -> Generator[Any, Any, Exception | None]:
        """Returns the first statement's error, if the connection can still be used."""
        pgconn = self._connection.pgconn
        pgconn.enter_pipeline_mode()
        expected = list(self._send(entries))
        pgconn.pipeline_sync()
        yield from generators.send(pgconn)
        failure = None
        try:
            for entry, name in expected:
                error = self._take(entry, name, (yield from generators.fetch_many(pgconn)))
                failure = failure or error
            yield from generators.fetch_many(pgconn)
            pgconn.exit_pipeline_mode()
        except errors.OperationalError as lost:
            raise failure or lost from None  # A server that ends a session first says why.
        return failure

    def _send(self, entries: list[_Entry]) -> Iterator[tuple[_Entry, bytes | None]]:
        """Give libpq one request at a time. Yields its entry, and a name if it only prepares the entry's statement."""
        pgconn, encoding = self._connection.pgconn, self._transformer.encoding
        may_prepare = self._connection.prepare_threshold is not None
        new: dict[str, bytes] = {}
        for entry in entries:
            if entry.values is None or not may_prepare:
                pgconn.send_query_params(entry.statement.encode(encoding), entry.values)
            else:
                if (name := self.prepared.get(entry.statement) or new.get(entry.statement)) is None:
                    name = new[entry.statement] = b"batch_%d" % next(self._numbers)
                    pgconn.send_prepare(name, entry.statement.encode(encoding))
                    yield entry, name
                pgconn.send_query_prepared(name, entry.values)
            yield entry, None

    def _take(self, entry: _Entry, name: bytes | None, results: Sequence[Any]) -> Exception | None:
        """Store the answer to one request, or return its error."""
        if not results:
            raise errors.OperationalError("the connection is lost")
        for result in results:
            if result.status == _FAILED:
                return _error_of(entry, errors.error_from_result(result, self._transformer.encoding))
        if results[0].status != _SKIPPED:
            self._store(entry, name, results[0])
        return None

    def _store(self, entry: _Entry, name: bytes | None, result: Any) -> None:
        if name is not None:
            self.prepared[entry.statement] = name
            return
        request = entry.request
        if result.ntuples:
            self._transformer.set_pgresult(result)
            rows = self._transformer.load_rows(0, result.ntuples, tuple)
            request.rows = rows if entry.if_no_row is None else [row[:-1] for row in rows]
        request.is_answered, request.rowcount = True, result.command_tuples or 0


def _error_of(entry: _Entry, error: Exception) -> Exception:
    return entry.if_no_row() if entry.if_no_row and isinstance(error, errors.DivisionByZero) else error
