"""psycopg 3's connection."""

import logging
import math
import selectors
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import psycopg
from psycopg import sql

from batch_celery.db.drivers.queues import StatementQueue
from batch_celery.db.drivers.remote import Server
from batch_celery.db.postgresql.driver import BEGIN_IF_WRITABLE, IN_TRANSACTION, PostgreSQLDriver
from batch_celery.db.postgresql.pinning import Pin
from batch_celery.db.postgresql.psycopg_queue import PipelineQueue
from batch_celery.model.caching import cached_property
from batch_celery.model.raising import contextmanager

_TICK = 0.1
_RESUMES_WHILE_SILENT = not psycopg.__version__.startswith("3.1.")
_HAS_PIPELINE_MODE = psycopg.Pipeline.is_supported()


class Cursor(psycopg.Cursor[Any]):
    connection: "Connection"

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        self.connection.run(query, partial(super().execute, params=params, **options), params)
        if query == BEGIN_IF_WRITABLE and _last_rows(self) == [("on",)]:
            raise psycopg.errors.ReadOnlySqlTransaction("the connection is read-only")
        return self

    def executemany(self, query: Any, params_seq: Any, **options: Any) -> None:
        pgconn = self.connection.pgconn
        in_pipeline = pgconn.pipeline_status
        try:
            self.connection.run(query, partial(super().executemany, params_seq=params_seq, **options))
        except psycopg.Error:
            # A session that ends midway can leave psycopg in its pipeline, on a connection that still looks open.
            if not self.connection.closed and pgconn.pipeline_status and not in_pipeline:
                pgconn.finish()
            raise

    @contextmanager
    def copy(self, statement: Any, params: Any = None, **options: Any) -> Iterator[psycopg.Copy]:  # type: ignore[override]
        with self.connection.pin.statement(), super().copy(statement, params, **options) as copy:
            yield copy


class Connection(psycopg.Connection[Any], PostgreSQLDriver):
    failure = psycopg.Error

    @classmethod
    def open_to(cls, server: Server, timeout: float) -> Self:
        arguments: dict[str, Any] = {"connect_timeout": math.ceil(timeout)} | server.arguments
        self = cls.connect(**arguments, autocommit=True, prepare_threshold=None, cursor_factory=Cursor)
        self.server, self.routines, self.pin = server, server.routines, Pin(self)
        return self

    @cached_property
    def _queue(self) -> PipelineQueue:
        return PipelineQueue(self)

    def set_up(self) -> None:
        super().set_up()
        if not self.is_pooled():
            self.prepare_threshold = 5

    def transaction_status(self) -> int:
        return self.pgconn.transaction_status or (IN_TRANSACTION if self._queue.entries else 0)

    def statement_queue(self) -> StatementQueue | None:
        # A step that has changed its session may have changed its encoding, or dropped our prepared statements.
        is_ours = not (self.lent or self.altered or self.pgconn.pipeline_status)
        return self._queue if _HAS_PIPELINE_MODE and is_ours and self.is_free() else None

    def send(self, statement: str, params: Any = None) -> psycopg.Cursor[Any]:
        return psycopg.Cursor(self).execute(statement, params, prepare=False)

    def last_rows(self, script: str, params: Sequence[Any]) -> list[Any]:
        return _last_rows(psycopg.ClientCursor(self).execute(script, params))

    def show_and_change(self, settings: Sequence[str], script: str) -> list[str]:
        cursor = self.send("".join(f"SHOW {name};" for name in settings) + script)
        values = []
        for _ in settings:
            values.append(cursor.fetchall()[0][0])
            cursor.nextset()
        return values

    def text_of(self, query: Any) -> str:
        if isinstance(query, str):
            return query
        return query.decode(errors="replace") if isinstance(query, bytes) else sql.Composed([query]).as_string(self)

    def run_pinned_outside_transaction(self, statement: str, execute: Callable[[], object]) -> None:
        # The pipeline ends by beginning a transaction. The pooler looks only at the state after the pipeline, so it
        # does not take the connection back.
        with self.pipeline():
            try:
                self.send("ROLLBACK")
                execute()
                self.send("BEGIN")
                self.send("SELECT 1").fetchall()
            except BaseException:
                # After an error the pipeline would end with no transaction, and the pooler would pass the session on.
                self.close()
                raise

    def commit(self) -> None:
        if self._queue.entries:
            self._queue.add_command("COMMIT")
            self._queue.flush()
        else:
            (self.pin.commit if self.pin.is_taken else super().commit)()

    def rollback(self) -> None:
        self._queue.entries.clear()
        (self.pin.rollback if self.pin.is_taken else super().rollback)()

    def _exec_command(self, command: Any, *arguments: Any, **options: Any) -> Any:
        # psycopg sends this after a rollback or a change to a table.
        if command == b"DEALLOCATE ALL":
            self._queue.prepared.clear()
        return super()._exec_command(command, *arguments, **options)

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        """Every operation of psycopg's passes here, before it has sent anything."""
        if self._queue.entries:
            self._queue.flush_under_lock()
        if not _RESUMES_WHILE_SILENT:
            return _wait(self._watched(gen), self.pgconn.socket)
        return super().wait(self._watched(gen), *arguments, **options)

    def listen(self, channels: Iterable[str]) -> int:
        for channel in channels:
            self.execute(f"LISTEN {channel}")
        return self.info.backend_pid

    def send_ping(self) -> None:
        self.pgconn.send_query(b"")

    def take_input(self, *, pinged: bool) -> bool:
        self.pgconn.consume_input()
        answered = False
        while pinged and not answered and not self.pgconn.is_busy():
            answered = self.pgconn.get_result() is None
        while self.pgconn.notifies():
            pass
        return answered

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Wrap one of psycopg's operations, to give it up if the connection stays silent.

        psycopg resumes a waiting operation ten times a second, and tells it whether the socket is ready.
        """
        silence = None
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    silence = None
                elif reason := (silence := silence or self.new_silence()).reason_to_give_up():
                    self.report_loss(reason)
                    self.pgconn.finish()
                    raise psycopg.OperationalError(reason)
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """False for psycopg's warning that an error has cancelled the rest of a pipeline on a connection of ours.

    The error itself is raised. The search for one rejected row would otherwise log the warning many times.
    """
    match record.args:
        case (psycopg.Pipeline() as pipeline, psycopg.errors.PipelineAborted()):
            return not isinstance(getattr(pipeline, "_conn", None), Connection)
    return True


logging.getLogger("psycopg").addFilter(_is_worth_logging)


def _wait(steps: Generator[int, int, Any], descriptor: int) -> Any:
    """Wait as psycopg does from 3.2 on. Earlier versions resume an operation only once its socket is ready."""
    try:
        wanted = next(steps)
        with selectors.DefaultSelector() as selector:
            while True:
                selector.register(descriptor, wanted)
                ready = selector.select(_TICK)
                selector.unregister(descriptor)
                wanted = steps.send(ready[0][1] if ready else 0)
    except StopIteration as end:
        return end.value


def _last_rows(cursor: psycopg.Cursor[Any]) -> list[Any]:
    while cursor.nextset():
        pass
    return cursor.fetchall()
