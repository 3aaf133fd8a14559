"""psycopg's connection."""

import math
import re
import uuid
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus

from batch_celery.db.drivers.effects import ChangeScope
from batch_celery.db.drivers.remote import ListeningDriver, Server
from batch_celery.db.postgresql.errors import READ_ONLY
from batch_celery.db.postgresql.pinning import Pin

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_BEGIN_IF_WRITABLE = f"{_BEGIN}; SHOW transaction_read_only"
_NO_LIMITS = "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0"
# A serialization failure, a lock's or a statement's time-out, and a session that is read-only.
_DUE_TO_DEFAULTS = ("40001", "55P03", "57014", READ_ONLY)
# The settings that can change what our statements mean, or whether they succeed, in the order for setting them.
_SETTINGS = (
    *("session_authorization", "role", "search_path", "row_security", "client_encoding"),
    *("standard_conforming_strings", "TimeZone", "DateStyle", "IntervalStyle", "extra_float_digits"),
    *("lock_timeout", "statement_timeout"),
)
# Process ids are reused. So a session is also identified by a moment at which it existed, and by its server's start.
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


class Connection(psycopg.Connection[Any], ListeningDriver):
    failure = psycopg.Error
    pin: Pin
    _pooled = _limited = False
    _token = _name = ""

    @classmethod
    def default_arguments(cls) -> dict[str, object]:
        return {"keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}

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
        # A pooler gives its clients a made-up process id. Behind a pooler, nothing may be set up to outlast a
        # transaction.
        self._pooled, self._token = identity[0] != self.info.backend_pid, uuid.uuid4().hex[:6]
        if not self._pooled:
            self.session, self.prepare_threshold = tuple(identity), 5

    def is_pooled(self) -> bool:
        return self._pooled

    def named(self, begin: str) -> str:
        """The statement `begin`, extended behind a pooler so that it gives the transaction our name.

        Sessions are evicted by name, and a pooler passes a session's name on to its next client if that sets none. So
        behind a pooler only transactions get the name.
        """
        # A step may have chosen a name of its own.
        if self._pooled and self.info.parameter_status("application_name") in (self._name, _idle_name(self._name)):
            return f"{begin}; SET LOCAL application_name = '{self._name}'"
        return begin

    def send(self, statement: str, params: Any = None) -> psycopg.Cursor[Any]:
        """Run a statement of the driver's own."""
        return psycopg.Cursor(self).execute(statement, params, prepare=False)

    def run(self, query: Any, execute: Callable[[Any], object], params: Any = None) -> None:
        if self.lent:
            self.note(self._text_of(query), params)
            if self._pooled and self.altered is ChangeScope.SESSION:
                self.pin.take()
        if isinstance(query, str) and query.startswith(_BEGIN):
            query = self.named(query)
        if self.pin.is_taken:
            text = self._text_of(query)
            # The step may rename its session, so identify it by process id from now on. This is not done before a SET,
            # because SET TRANSACTION must come before any query.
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
        # A pooler keeps connections that it opened while the database was read-only. Finding that out at BEGIN wastes
        # none of the step's work.
        return _BEGIN_IF_WRITABLE if self._pooled and not self.pin.is_taken else _BEGIN

    def has_transaction(self) -> bool:
        return self.pin.has_transaction if self.pin.is_taken else bool(self.pgconn.transaction_status)

    def only_reads(self) -> bool:
        query = "SELECT current_setting('transaction_read_only')::bool AND txid_current_if_assigned() IS NULL"
        return bool(self.send(query).fetchall()[0][0])

    def is_free(self) -> bool:
        return self.pgconn.transaction_status in (TransactionStatus.IDLE, TransactionStatus.INTRANS)

    def take_back(self) -> bool:
        if self.altered is ChangeScope.SESSION:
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
            "SELECT set_config('application_name', %s, false)", [_idle_name(self._name) if self._pooled else self._name]
        )
        if self._pooled:
            self.session = self._name

    def works_for(self, other: "Connection") -> bool:
        session = other.session
        condition, values = _condition(session)
        if isinstance(session, str):
            # Look for the present name too. A step may have changed it, and a transaction that has only just begun may
            # not have set it yet.
            condition, values = _HAS_NAME, [[session, other.info.parameter_status("application_name")]]
        return bool(
            self._select_other_sessions("1", f"wait_event_type IS DISTINCT FROM 'Client' AND {condition}", values)
        )

    def end_session(self, session: Hashable) -> None:
        condition, values = _condition(session)
        with suppress(psycopg.errors.InsufficientPrivilege):
            self._select_other_sessions(_END, condition, values)

    def end_tagged(self, tag: str) -> None:
        self._select_other_sessions(_END, "starts_with(application_name, %s) AND xact_start IS NOT NULL", [tag])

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

    def _select_other_sessions(self, column: str, condition: str, values: list[Any]) -> list[Any]:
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
        """Run one of the library's statements outside a transaction.

        It runs under the server's default settings, since behind a pooler the session is not ours to change. If it
        fails because of them, it has had no effect. It is then repeated in a transaction that overrides them.
        """
        try:
            execute(query)
            return
        except psycopg.Error as error:
            if error.sqlstate not in _DUE_TO_DEFAULTS or self._text_of(query).startswith("BEGIN"):
                raise
        self.send(self.named(self.begin_statement()))
        try:
            execute(query)
        except psycopg.Error as error:
            # A read-only connection is closed inside the transaction, so that a pooler drops its own one too.
            if error.sqlstate != READ_ONLY and not self.closed:
                self.rollback()
            raise
        self.commit()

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


def _condition(session: Hashable) -> tuple[str, list[Any]]:
    """The condition that finds a session: by its `_IDENTITY` or, behind a pooler, by its `application_name`."""
    if isinstance(session, tuple):
        return _IS_SAME, list(session)
    return _HAS_NAME, [[session]]


def _idle_name(name: str) -> str:
    """What a session behind a pooler is called between our transactions."""
    return name.replace("batch_celery", "batch_celery ", 1)
