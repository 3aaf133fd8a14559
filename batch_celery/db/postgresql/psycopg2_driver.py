"""psycopg2's connection."""

import math
import selectors
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import psycopg2  # type: ignore[import-untyped]
from psycopg2 import extensions, sql

from batch_celery.db.drivers.blocking import BlockingDriver
from batch_celery.db.drivers.call_threads import call_in_thread
from batch_celery.db.drivers.remote import Server
from batch_celery.db.postgresql import psycopg2_cursors
from batch_celery.db.postgresql.driver import IDENTITY, PostgreSQLDriver
from batch_celery.db.postgresql.pinning import Pin


def _session_attribute(name: str) -> Any:
    """In autocommit, psycopg2 applies this attribute with a SET of its own."""
    native = getattr(extensions.connection, name)

    def change(self: "Connection", value: object) -> None:
        if self.autocommit:
            self.change_session(partial(native.__set__, self, value), read_only=name == "readonly" and bool(value))
        else:
            native.__set__(self, value)

    return property(native.__get__, change)


class Connection(extensions.connection, PostgreSQLDriver, BlockingDriver):  # type: ignore[misc]
    failure = psycopg2.Error
    readonly, deferrable, isolation_level = map(_session_attribute, ("readonly", "deferrable", "isolation_level"))
    _listener: Any = None
    """Takes this connection's place from `listen` on. Only an asynchronous connection can ping without waiting."""

    @classmethod
    def open_to(cls, server: Server, timeout: float) -> Self:
        arguments: dict[str, Any] = {"connect_timeout": math.ceil(timeout)} | server.arguments
        self = call_in_thread(partial(cls, extensions.make_dsn(**arguments)))
        self.autocommit = True
        self.server, self.routines, self.pin = server, server.routines, Pin(self)
        self.watch_socket(self.fileno())
        return self

    @classmethod
    def lost(cls, reason: str) -> Exception:
        error: Exception = psycopg2.OperationalError(reason)
        return error

    def cursor(self, name: str | None = None, cursor_factory: Any = None, *arguments: Any, **options: Any) -> Any:
        factory = psycopg2_cursors.observed(cursor_factory or self.cursor_factory, named=name is not None)
        return super().cursor(name, factory, *arguments, **options)

    def commit(self) -> None:
        self.pin.commit() if self.pin.is_taken else self._end("COMMIT", super().commit)

    def rollback(self) -> None:
        self.pin.rollback() if self.pin.is_taken else self._end("ROLLBACK", super().rollback)

    def set_isolation_level(self, level: int | None) -> None:
        self.blocking(partial(super().set_isolation_level, level))

    def set_session(self, *arguments: Any, **options: Any) -> None:
        self.change_session(partial(super().set_session, *arguments, **options), read_only=options.get("readonly"))

    def set_client_encoding(self, encoding: str) -> None:
        self.change_session(partial(super().set_client_encoding, encoding))

    def change_session(self, native: Callable[[], None], *, read_only: bool | None = False) -> None:
        """Call a method of psycopg2's that changes the session. It counts as a statement that is not understood."""
        self.run("psycopg2 read only" if read_only else "psycopg2", lambda _: self.blocking(native))

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self.close_unless_given_up()

    def close_library(self) -> None:
        super().close()

    def transaction_status(self) -> int:
        return int(self.info.transaction_status)

    def send(self, statement: str | bytes, params: Any = None) -> Any:
        cursor = super().cursor(cursor_factory=extensions.cursor)
        self.blocking(partial(cursor.execute, statement, params))
        return cursor

    def last_rows(self, script: str, params: Sequence[Any]) -> list[Any]:
        return list(self.send(script, params))

    def show_and_change(self, settings: Sequence[str], script: str) -> list[str]:
        values = self.send("SELECT " + ", ".join(["pg_catalog.current_setting(%s)"] * len(settings)), settings)
        self.send(f"{script}; SET LOCAL DateStyle = ISO")  # psycopg2 reads no other style, whatever the default is.
        return list(values.fetchone())

    def text_of(self, query: Any) -> str:
        if isinstance(query, sql.Composable):
            return str(query.as_string(self))
        return query.decode(errors="replace") if isinstance(query, bytes) else str(query)

    def run_pinned_outside_transaction(self, statement: str, execute: Callable[[], object]) -> None:
        raise psycopg2.NotSupportedError(
            f"{statement.strip()[:60]!r} cannot run in a transaction, and this step has changed its session. Outside a "
            "transaction, the pooler would pass that session on to another client, and psycopg2 cannot prevent it. "
            "Run the statement in a step that does not change its session, or give the step a database= that "
            "bypasses the pooler."
        )

    def listen(self, channels: Iterable[str]) -> int:
        # The URL may name several hosts.
        place = {"host": self.info.host, "port": self.info.port, "application_name": self._name}
        self._listener = call_in_thread(partial(psycopg2.connect, **self.server.arguments | place, async_=True))
        deadline = time.monotonic() + self.server.bounds.answer_within
        self._wait_for_listener(deadline)
        self._listening = self._listener.cursor()
        self._listening.execute("".join(f"LISTEN {channel}; " for channel in channels) + f"SELECT {IDENTITY}")
        self._wait_for_listener(deadline)
        self.session = self._listening.fetchone()
        self.close_unless_given_up()
        return int(self._listener.info.backend_pid)

    def fileno(self) -> int:
        return int(super().fileno() if self._listener is None else self._listener.fileno())

    def send_ping(self) -> None:
        self._listening.execute("SELECT 1")

    def take_input(self, *, pinged: bool) -> bool:
        state = self._listener.poll()
        self._listener.notifies.clear()
        return pinged and state == extensions.POLL_OK

    def _wait_for_listener(self, deadline: float) -> None:
        while (state := self._listener.poll()) != extensions.POLL_OK:
            event = selectors.EVENT_READ if state == extensions.POLL_READ else selectors.EVENT_WRITE
            with selectors.DefaultSelector() as selector:
                selector.register(self._listener.fileno(), event)
                if not selector.select(deadline - time.monotonic()):
                    raise self.lost("the server did not answer in time")

    def _end(self, statement: str, native: Callable[[], None]) -> None:
        """psycopg2's own methods end only a transaction that it has begun itself."""
        if self.status != extensions.STATUS_READY:
            self.blocking(native)
        elif self.transaction_status():
            self.send(statement)
