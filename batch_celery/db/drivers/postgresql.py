"""psycopg's connection."""

import math
import re
import uuid
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus

from batch_celery.db.drivers.effects import Lasts
from batch_celery.db.drivers.pinning import Pin
from batch_celery.db.drivers.remote import RemoteDriver, Server

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_BEGIN_IF_WRITABLE = f"{_BEGIN}; SHOW transaction_read_only"
_NO_LIMITS = "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0"
# A serialization failure, a lock's or a statement's time-out, and a session that is read-only.
_DUE_TO_DEFAULTS = ("40001", "55P03", "57014", "25006")
_READ_ONLY = "25006"
# The settings that can change what our statements mean, or whether they succeed, in the order for setting them.
_SETTINGS = (
    *("session_authorization", "role", "search_path", "row_security", "client_encoding"),
    *("standard_conforming_strings", "TimeZone", "DateStyle", "IntervalStyle", "extra_float_digits"),
    *("lock_timeout", "statement_timeout"),
)
# Process ids are used again, so a session is also known by a moment in its life and by its server's start.
_IDENTITY = "pg_backend_pid(), extract(epoch FROM clock_timestamp()), extract(epoch FROM pg_postmaster_start_time())"
_IS_SAME = """pid = %s AND extract(epoch FROM backend_start) <= %s
    AND extract(epoch FROM pg_postmaster_start_time()) = %s"""
_HAS_LIMITS = "current_setting('statement_timeout') <> '0' OR current_setting('lock_timeout') <> '0'"
_SETS = re.compile(r"\s*SET\b", re.I)
_ROUTINES = """SELECT lower(proname) FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = prolang
    WHERE lower(proname) = ANY(%s) AND provolatile = 'v' AND lanname NOT IN ('c', 'internal')
    AND pronamespace <> 'pg_catalog'::regnamespace"""
# A pooler's connection keeps the name of its last client until the next one takes it.
_HAS_NAME = "application_name = ANY(%s) AND xact_start IS NOT NULL"
_END = "pg_terminate_backend(pid)"


class Cursor(psycopg.Cursor[Any]):
    connection: "Connection"

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        self.connection.run(query, partial(super().execute, params=params, **options), params)
        if query == _BEGIN_IF_WRITABLE and self.nextset() and self.fetchone() == ("on",):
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
    def copy(self, statement: Any, params: Any = None, **options: Any) -> Iterator[psycopg.Copy]:
        with self.connection.pin.statement(), super().copy(statement, params, **options) as copy:
            yield copy


class Connection(psycopg.Connection[Any], RemoteDriver):
    failure = psycopg.Error
    pin: Pin
    _pooled = _limited = False
    _token = _name = ""

    @classmethod
    def open_to(cls, server: Server, timeout: float) -> Self:
        arguments: dict[str, Any] = {"connect_timeout": math.ceil(timeout)} | server.arguments
        self = cls.connect(**arguments, autocommit=True, prepare_threshold=None, cursor_factory=Cursor)
        self.server, self.routines, self.pin = server, server.routines, Pin(self)
        return self

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        # libpq gives no SQLSTATE for a connection that failed.
        return "FATAL:" in str(error)

    def set_up(self) -> None:
        *identity, self._limited = self.send(f"SELECT {_IDENTITY}, {_HAS_LIMITS}").fetchall()[0]
        # A pooler hands its clients a made-up process id. Behind one, nothing may outlive a transaction.
        self._pooled, self._token = identity[0] != self.info.backend_pid, uuid.uuid4().hex[:6]
        if not self._pooled:
            self.session, self.prepare_threshold = tuple(identity), 5

    def is_pooled(self) -> bool:
        return self._pooled

    def marked(self, begin: str) -> str:
        """A statement that begins a transaction, and behind a pooler also gives it our name.

        A pooler leaves a session's name to its next client, if that has none. So the name by which a session is
        ended is given to transactions alone.
        """
        # A step may have chosen a name of its own.
        if self._pooled and self.info.parameter_status("application_name") in (self._name, _between(self._name)):
            return f"{begin}; SET LOCAL application_name = '{self._name}'"
        return begin

    def send(self, statement: str, params: Any = None) -> psycopg.Cursor[Any]:
        """Run a statement of the driver's own."""
        return psycopg.Cursor(self).execute(statement, params, prepare=False)

    def run(self, query: Any, execute: Callable[[Any], object], params: Any = None) -> None:
        if self.lent:
            self.note(self._text_of(query), params)
            if self._pooled and self.altered is Lasts.SESSION:
                self.pin.take()
        if isinstance(query, str) and query.startswith(_BEGIN):
            query = self.marked(query)
        if self.pin.is_taken:
            text = self._text_of(query)
            # The step may rename its session. The query is put off, since SET TRANSACTION must come before any.
            if isinstance(self.session, str) and self.is_free() and not _SETS.match(text):
                self.session = self.send(f"SELECT {_IDENTITY}").fetchall()[0]
            self.pin.run(text, lambda part: execute(query if part is text else part))
        elif self.lent or self.pgconn.transaction_status:
            execute(query)
        else:
            self._run_alone(query, execute)

    def commit(self) -> None:
        (self.pin.commit if self.pin.is_taken else super().commit)()

    def rollback(self) -> None:
        (self.pin.rollback if self.pin.is_taken else super().rollback)()

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *arguments, **options)

    def begin_statement(self) -> str:
        if not self.lent:
            return f"{_BEGIN}; {_NO_LIMITS}"
        if self.asked_read_only:
            return f"{_BEGIN} READ WRITE"
        # A pooler keeps connections that it opened while the database was read-only. Found now, they cost no work.
        return _BEGIN_IF_WRITABLE if self._pooled and not self.pin.is_taken else _BEGIN

    def has_transaction(self) -> bool:
        return self.pin.has_transaction if self.pin.is_taken else bool(self.pgconn.transaction_status)

    def only_reads(self) -> bool:
        query = "SELECT current_setting('transaction_read_only')::bool AND txid_current_if_assigned() IS NULL"
        return bool(self.send(query).fetchall()[0][0])

    def is_free(self) -> bool:
        return self.pgconn.transaction_status in (TransactionStatus.IDLE, TransactionStatus.INTRANS)

    def take_back(self) -> bool:
        if self.altered is Lasts.SESSION:
            # Closing frees them too, but only a moment later.
            with suppress(psycopg.Error):
                self.send("SELECT pg_catalog.pg_advisory_unlock_all()")
        return super().take_back()

    @contextmanager
    def usual_settings(self) -> Iterator[None]:
        if not (self.altered or self._limited) or not self.pgconn.transaction_status:
            yield
            return
        shown = "".join(f"SHOW {name};" for name in _SETTINGS)
        usual = "".join(f"SET LOCAL {name} TO DEFAULT;" for name in _SETTINGS[:-2])
        cursor = self.send(f"{shown}{usual}{_NO_LIMITS}; SET LOCAL application_name = '{self._name}'")
        values = []
        for name in _SETTINGS:
            values += [name, cursor.fetchall()[0][0]]
            cursor.nextset()
        try:
            yield
        finally:
            if self.pgconn.transaction_status == TransactionStatus.INTRANS:
                self.send("SELECT " + ", ".join(["pg_catalog.set_config(%s, %s, true)"] * len(_SETTINGS)), values)

    def stored_routines(self, names: Collection[str]) -> Collection[str]:
        return {name for (name,) in self.send(_ROUTINES, [list(names)])}

    def tag(self, node: str, holder: str) -> None:
        self._name = holder + self._token
        self.send(
            "SELECT set_config('application_name', %s, false)", [_between(self._name) if self._pooled else self._name]
        )
        if self._pooled:
            self.session = self._name

    def works_for(self, other: "Connection") -> bool:
        session = other.session
        condition, values = _condition(session)
        if isinstance(session, str):
            # A step may have changed the name, and so does a transaction that has only just begun.
            condition, values = _HAS_NAME, [[session, other.info.parameter_status("application_name")]]
        return bool(self._of_others("1", f"wait_event_type IS DISTINCT FROM 'Client' AND {condition}", values))

    def end_session(self, session: Any) -> None:
        condition, values = _condition(session)
        with suppress(psycopg.errors.InsufficientPrivilege):
            self._of_others(_END, condition, values)

    def end_tagged(self, tag: str) -> None:
        self._of_others(_END, "starts_with(application_name, %s) AND xact_start IS NOT NULL", [tag])

    def _of_others(self, column: str, condition: str, values: list[Any]) -> list[Any]:
        """Select from the other sessions as the user who logged in. A default role may neither see nor end them."""
        query = f"SELECT {column} FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND {condition}"
        cursor = psycopg.ClientCursor(self).execute(f"SET LOCAL ROLE NONE; {query}", values)
        cursor.nextset()
        return cursor.fetchall()

    def _text_of(self, query: Any) -> str:
        if isinstance(query, str):
            return query
        return query.decode(errors="replace") if isinstance(query, bytes) else sql.Composed([query]).as_string(self)

    def _run_alone(self, query: Any, execute: Callable[[Any], object]) -> None:
        """Our lone statements run under the server's defaults, since behind a pooler no session is ours to set.

        One that fails because of them has had no effect, and is repeated in a transaction that overrides them.
        """
        try:
            execute(query)
            return
        except psycopg.Error as error:
            if error.sqlstate not in _DUE_TO_DEFAULTS or self._text_of(query).startswith("BEGIN"):
                raise
        self.send(self.marked(self.begin_statement()))
        try:
            execute(query)
        except psycopg.Error as error:
            # A read-only connection is closed inside the transaction, so that a pooler drops its own one too.
            if error.sqlstate != _READ_ONLY and not self.closed:
                self.rollback()
            raise
        self.commit()

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes a waiting operation ten times a second, with whether its socket is ready."""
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


def _condition(session: Any) -> tuple[str, list[Any]]:
    """A session is known by its `_IDENTITY` or, while a pooler may swap it, by its `application_name`."""
    if isinstance(session, tuple):
        return _IS_SAME, list(session)
    return _HAS_NAME, [[session]]


def _between(name: str) -> str:
    """What a session behind a pooler is called between our transactions."""
    return name.replace("batch_celery", "batch_celery ", 1)
