"""What the connections of psycopg 3 and psycopg2 have in common."""

import re
import uuid
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from batch_celery.db.drivers.effects import ChangeScope
from batch_celery.db.drivers.remote import ListeningDriver
from batch_celery.db.error_codes import sqlstate_of
from batch_celery.db.postgresql.errors import READ_ONLY
from batch_celery.db.postgresql.pinning import Pin
from batch_celery.model.raising import contextmanager

_IDLE, IN_TRANSACTION = 0, 2  # Two of libpq's transaction statuses.
_NO_PRIVILEGE = "42501"
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_IS_READ_ONLY = "SHOW transaction_read_only"
BEGIN_IF_WRITABLE = f"{_BEGIN}; {_IS_READ_ONLY}"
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
IDENTITY = "pg_backend_pid(), extract(epoch FROM clock_timestamp()), extract(epoch FROM pg_postmaster_start_time())"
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


class PostgreSQLDriver(ListeningDriver):
    """A subclass passes each statement of its cursors through `run`, and ends transactions through a taken `pin`."""

    pin: Pin
    info: Any
    closed: Any
    commit: Callable[[], None]
    rollback: Callable[[], None]
    _pooled = _limited = False
    _token = _name = ""

    def transaction_status(self) -> int:
        """libpq's status. It is 0 outside a transaction."""
        raise NotImplementedError

    def send(self, statement: str, params: Any = None) -> Any:
        """Run a statement of the driver's own, and return its cursor."""
        raise NotImplementedError

    def last_rows(self, script: str, params: Sequence[Any]) -> list[Any]:
        """Run several statements at once, and return the rows of the last."""
        raise NotImplementedError

    def show_and_change(self, settings: Sequence[str], script: str) -> list[str]:
        """Return the values that the settings had before `script` ran."""
        raise NotImplementedError

    def text_of(self, query: Any) -> str:
        raise NotImplementedError

    def run_pinned_outside_transaction(self, statement: str, execute: Callable[[], object]) -> None:
        """Run a statement that refuses to run in a transaction, such as VACUUM, and keep the pooler's connection."""
        raise NotImplementedError

    @classmethod
    def default_arguments(cls) -> dict[str, object]:
        return {"keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        # libpq gives no SQLSTATE for a connection that failed.
        return "FATAL:" in str(error)

    def set_up(self) -> None:
        *identity, self._limited = self.send(f"SELECT {IDENTITY}, {_HAS_LIMITS}").fetchall()[0]
        # A pooler gives its clients a made-up process id. Behind a pooler, nothing may be set up to outlast a
        # transaction.
        self._pooled, self._token = identity[0] != self.info.backend_pid, uuid.uuid4().hex[:6]
        if not self._pooled:
            self.session = tuple(identity)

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

    def run(self, query: Any, execute: Callable[[Any], object], params: Any = None) -> None:
        if self.lent:
            self.note(self.text_of(query), params)
            if self._pooled and self.altered is ChangeScope.SESSION:
                self.pin.take()
        if query == BEGIN_IF_WRITABLE:
            query = f"{self.named(_BEGIN)}; {_IS_READ_ONLY}"  # psycopg2 keeps only the last result.
        elif isinstance(query, str) and query.startswith(_BEGIN):
            query = self.named(query)
        if self.pin.is_taken:
            text = self.text_of(query)
            # The step may rename its session, so identify it by process id from now on. This is not done before a SET,
            # because SET TRANSACTION must come before any query.
            if isinstance(self.session, str) and self.is_free() and not _SETS.match(text):
                self.session = self.send(f"SELECT {IDENTITY}").fetchall()[0]
            self.pin.run(text, lambda part: execute(query if part is text else part))
        elif self.lent or self.transaction_status():
            execute(query)
        else:
            self.run_alone(query, execute)

    def begin_statement(self) -> str:
        if not self.lent:
            return f"{_BEGIN}; {_NO_LIMITS}"
        if self.asked_read_only:
            return f"{_BEGIN} READ WRITE"
        # A pooler keeps connections that it opened while the database was read-only. Finding that out at BEGIN wastes
        # none of the step's work.
        return BEGIN_IF_WRITABLE if self._pooled and not self.pin.is_taken else _BEGIN

    def has_transaction(self) -> bool:
        return self.pin.has_transaction if self.pin.is_taken else bool(self.transaction_status())

    def only_reads(self) -> bool:
        query = "SELECT current_setting('transaction_read_only')::bool AND txid_current_if_assigned() IS NULL"
        return bool(self.send(query).fetchall()[0][0])

    def is_free(self) -> bool:
        return self.transaction_status() in (_IDLE, IN_TRANSACTION)

    def take_back(self) -> bool:
        if self.altered is ChangeScope.SESSION:
            # Closing frees them too, but only a moment later.
            with suppress(self.failure):
                self.send("SELECT pg_catalog.pg_advisory_unlock_all()")
        return super().take_back()

    @contextmanager
    def usual_settings(self) -> Iterator[None]:
        if not (self.altered or self._limited) or not self.transaction_status():
            yield
            return
        usual = "".join(f"SET LOCAL {name} TO DEFAULT;" for name in _SETTINGS[:-2])
        found = self.show_and_change(_SETTINGS, f"{usual}{_NO_LIMITS}; SET LOCAL application_name = '{self._name}'")
        values = [each for pair in zip(_SETTINGS, found, strict=True) for each in pair]
        try:
            yield
        finally:
            if self.transaction_status() == IN_TRANSACTION:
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

    def works_for(self, other: "PostgreSQLDriver") -> bool:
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
        try:
            self._select_other_sessions(_END, condition, values)
        except self.failure as error:
            if sqlstate_of(error) != _NO_PRIVILEGE:
                raise

    def end_tagged(self, tag: str) -> None:
        self._select_other_sessions(_END, "starts_with(application_name, %s) AND xact_start IS NOT NULL", [tag])

    def _select_other_sessions(self, column: str, condition: str, values: list[Any]) -> list[Any]:
        """Select from the other sessions as the user who logged in. A default role may neither see nor end them."""
        query = f"SELECT {column} FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND {condition}"
        return self.last_rows(f"SET LOCAL ROLE NONE; {query}", values)

    def run_alone(self, query: Any, execute: Callable[[Any], object]) -> None:
        """Run one of the library's statements outside a transaction.

        It runs under the server's default settings, since behind a pooler the session is not ours to change. If it
        fails because of them, it has had no effect. It is then repeated in a transaction that overrides them.
        """
        try:
            execute(query)
            return
        except self.failure as error:
            if sqlstate_of(error) not in _DUE_TO_DEFAULTS or self.text_of(query).startswith("BEGIN"):
                raise
        self.run_in_transaction(query, execute)

    def run_in_transaction(self, query: Any, execute: Callable[[Any], object]) -> None:
        self.send(self.named(self.begin_statement()))
        try:
            execute(query)
        except self.failure as error:
            # A read-only connection is closed inside the transaction, so that a pooler drops its own one too.
            if sqlstate_of(error) != READ_ONLY and not self.closed:
                self.rollback()
            raise
        self.commit()


def _condition(session: Hashable) -> tuple[str, list[Any]]:
    """The condition that finds a session: by its `IDENTITY` or, behind a pooler, by its `application_name`."""
    if isinstance(session, tuple):
        return _IS_SAME, list(session)
    return _HAS_NAME, [[session]]


def _idle_name(name: str) -> str:
    """What a session behind a pooler is called between our transactions."""
    return name.replace("batch_celery", "batch_celery ", 1)
