"""PyMySQL's connection."""

import io
import math
import re
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Self

import pymysql  # type: ignore[import-untyped]
import sqlalchemy as sa
from pymysql.constants import ER, SERVER_STATUS  # type: ignore[import-untyped]

from batch_celery.db.drivers.effects import ChangeScope
from batch_celery.db.drivers.remote import RemoteDriver, Server
from batch_celery.db.drivers.unread import OpenCursors, Resumable
from batch_celery.db.mysql import packets
from batch_celery.db.mysql.settings import LOCK_WAIT
from batch_celery.db.mysql.syntax import SYNTAX

_TICK = 0.2
_CLIENT_ERRORS = range(2000, 3000)
# The variables that can change what our statements mean, or whether they succeed.
_VARIABLES = (
    *("sql_mode", "time_zone", "character_set_client", "character_set_results", "collation_connection"),
    *("innodb_lock_wait_timeout", "lock_wait_timeout", "sql_select_limit", "sql_safe_updates", "max_join_size"),
    *("sql_big_selects", "sql_auto_is_null", "unique_checks", "insert_id"),
)
# @@timestamp is the time of day unless it was set, and setting it to 0 makes it that again.
_TIMESTAMP = "IF(ABS(@@timestamp - UNIX_TIMESTAMP(SYSDATE(6))) > 5, @@timestamp, 0)"
_ENDS_TRANSACTION = re.compile(r"\s*(?:ROLLBACK[\s;]*$|START|BEGIN)", re.I)
_SESSIONS = "SELECT id FROM information_schema.processlist WHERE "


@cache
def _observed(base: Any) -> type:
    class ObservedCursor(base):  # type: ignore[misc]
        def execute(self, query: Any, args: Any = None) -> Any:
            if isinstance(query, str):  # `executemany` passes the rows of an INSERT on as bytes.
                self.connection.note(query, args)
            try:
                return super().execute(query, args)
            except pymysql.OperationalError as error:
                self.connection.note_failure(error)
                raise

        def executemany(self, query: str, args: Any) -> Any:
            self.connection.note(query)
            return super().executemany(query, args)

    return ObservedCursor


class _StreamingCursor(Resumable, pymysql.cursors.SSCursor):  # type: ignore[misc]
    def execute(self, query: Any, args: Any = None) -> Any:
        count = super().execute(query, args)
        self.connection.streams.add(self)
        return count


class Connection(pymysql.Connection, RemoteDriver):  # type: ignore[misc]
    failure = pymysql.Error
    syntax = SYNTAX
    session: tuple[int, str, str] | None = None
    _sock: Any
    _time_limit = ""
    """The variable that limits a statement's time."""
    _users_limit: Any = 0
    _aborted_by: tuple[Any, ...] | None = None
    """The error with which the server rolled back the transaction. It is kept until the caller rolls back too."""

    def __init__(self, **arguments: Any) -> None:
        self.streams = OpenCursors()
        self._usual: dict[str, Any] = {}
        super().__init__(**arguments)

    @classmethod
    def prepare_engine(cls, engine: sa.Engine) -> None:
        sa.event.listen(engine, "connect", lambda raw, _: packets.limit_statements(raw))

    @classmethod
    def default_arguments(cls) -> dict[str, object]:
        return {"charset": "utf8mb4"}

    @classmethod
    def open_to(cls, server: Server, timeout: float) -> Self:
        # PyMySQL's connect_timeout does not cover the server's greeting.
        timeout = server.arguments.get("connect_timeout", timeout)
        limits = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), timeout)
        self = cls(**server.arguments | limits | {"autocommit": True})
        self.server, self.routines = server, server.routines
        self._sock = _WatchedSocket(self)
        self._rfile = io.BufferedReader(self._sock)
        return self

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        return isinstance(error, pymysql.OperationalError) and error.args[0] not in _CLIENT_ERRORS

    def set_up(self) -> None:
        self._time_limit = "max_statement_time" if "MariaDB" in self.get_server_info() else "max_execution_time"
        ((self._users_limit,),) = self.send(f"SELECT @@{self._time_limit} LIMIT 1")
        self.send("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        # A session that is not strict clips the values that do not fit, and only warns.
        self.send(
            f"SET {self._time_limit} = 0, innodb_lock_wait_timeout = {LOCK_WAIT}, "
            "sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')"
        )
        self._usual = self._settings()
        # Session ids start again when the server restarts. So a session is also identified by its client's port or, on
        # a Unix socket, by a named lock.
        lock = f"batch_celery/{uuid.uuid4().hex}"
        query = "SELECT id, host, GET_LOCK(%s, 0) FROM information_schema.processlist WHERE id = CONNECTION_ID()"
        ((number, host, _),) = self.send(query, [lock])
        self.session = (number, host, lock)

    def send(self, statement: str, args: Any = None) -> Any:
        """Run a statement of the driver's own."""
        with pymysql.cursors.Cursor(self) as cursor:
            cursor.execute(statement, args)
            return cursor.fetchall()

    def cursor(self, cursor: Any = None) -> Any:
        return _observed(_StreamingCursor if cursor is pymysql.cursors.SSCursor else cursor or self.cursorclass)(self)

    def note(self, statement: str, parameters: Any = None) -> None:
        if self._aborted_by and not _ENDS_TRANSACTION.match(statement):
            raise pymysql.OperationalError(*self._aborted_by)
        self._aborted_by = None
        super().note(statement, parameters)

    def note_failure(self, error: Exception) -> None:
        """After a deadlock, make statements fail until the rollback, as PostgreSQL does.

        MySQL has already ended the transaction, so each further statement would commit by itself.
        """
        if error.args[0] in (ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT) and self.has_transaction():
            self.send("DO 0")  # This refreshes the status, since an error does not say whether a transaction is open.
            self._aborted_by = None if self.has_transaction() else error.args

    def commit(self) -> None:
        if self._aborted_by:
            raise pymysql.OperationalError(*self._aborted_by)
        super().commit()

    def rollback(self) -> None:
        self._aborted_by = None
        super().rollback()

    def select_db(self, db: Any) -> None:
        self.note("USE")
        super().select_db(db)

    def close(self) -> None:
        if self.open:
            super().close()

    def _execute_command(self, command: int, sql: Any) -> None:
        # PyMySQL would throw away the rest of a result that is being streamed.
        self.streams.set_aside()
        super()._execute_command(command, sql)

    def begin_statement(self) -> str:
        if self.altered:
            self.send("SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE")
        return "START TRANSACTION"  # Under sql_mode ORACLE, BEGIN opens a block.

    def has_transaction(self) -> bool:
        return bool(self._aborted_by or self.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    def is_free(self) -> bool:
        return not self.streams

    def lend(self) -> None:
        if self._users_limit and not self.lent:
            self._set({self._time_limit: self._users_limit})
        super().lend()

    def take_back(self) -> bool:
        try:
            if self.altered is ChangeScope.SESSION:
                self.send("DO RELEASE_ALL_LOCKS()")  # Closing frees them too, but only a moment later.
            elif self._users_limit and self.lent:
                self._set({self._time_limit: 0})
        except pymysql.Error:
            return False
        return super().take_back()

    @contextmanager
    def usual_settings(self) -> Iterator[None]:
        found = self._settings() if self.altered else {self._time_limit: self._users_limit}
        changed = {name: value for name, value in found.items() if value != self._usual[name]}
        self._set({name: self._usual[name] for name in changed})
        try:
            yield
        finally:
            if self.open:
                self._set(changed)

    def stored_routines(self, names: Collection[str]) -> Collection[str]:
        query = """SELECT LOWER(routine_name) FROM information_schema.routines
            WHERE routine_name IN %s AND routine_schema <> 'sys'"""
        return {name for (name,) in self.send(query, [tuple(names)])}

    def tag(self, node: str, holder: str) -> None:
        calls = ["RELEASE_LOCK(CONCAT(%s, CONNECTION_ID()))"] * 2 + ["GET_LOCK(CONCAT(%s, CONNECTION_ID()), 0)"] * 2
        self.send(f"DO {', '.join(calls)}", [*(self.tags or (node, holder)), node, holder])

    def works_for(self, other: "Connection") -> bool:
        assert other.session is not None
        busy = "command <> 'Sleep' AND COALESCE(state, '') NOT IN ('Writing to net', 'Sending to client')"
        return bool(self.send(f"{_SESSIONS} id = %s AND host = %s AND {busy}", other.session[:2]))

    def end_session(self, session: Hashable) -> None:
        is_same = "id = %s AND host = %s AND (host REGEXP ':[0-9]+$' OR IS_USED_LOCK(%s) = id)"
        self._kill(self.send(f"{_SESSIONS} {is_same} AND id <> CONNECTION_ID()", session), ER.KILL_DENIED_ERROR)

    def end_tagged(self, tag: str) -> None:
        self._kill(self.send(f"{_SESSIONS} IS_USED_LOCK(CONCAT(%s, id)) = id AND id <> CONNECTION_ID()", [tag]))

    def _kill(self, sessions: tuple[tuple[Any, ...], ...], *harmless: int) -> None:
        for (session,) in sessions:
            try:
                self.send(f"KILL {int(session)}")
            except pymysql.Error as error:
                if error.args[0] not in (ER.NO_SUCH_THREAD, *harmless):
                    raise

    def _settings(self) -> dict[str, Any]:
        asked = {name: f"@@{name}" for name in (*_VARIABLES, self._time_limit)}
        asked |= {"timestamp": _TIMESTAMP, "role": "CURRENT_ROLE()", "database": "DATABASE()"}
        (values,) = self.send(f"SELECT {', '.join(asked.values())} LIMIT 1")
        return dict(zip(asked, values, strict=True))

    def _set(self, settings: dict[str, Any]) -> None:
        variables = {name: value for name, value in settings.items() if name not in ("role", "database")}
        if variables:
            self.send("SET " + ", ".join(f"{name} = %s" for name in variables), list(variables.values()))
        if "role" in settings:
            self.send(f"SET ROLE {_quoted(settings['role']) if settings['role'] else 'NONE'}")
        if settings.get("database"):
            self.send(f"USE {_quoted(settings['database'])}")


class _WatchedSocket(io.RawIOBase):
    """Wraps a connection's socket, and asks the server about each long silence.

    It gives up by raising TimeoutError, since PyMySQL closes the connection on any OSError.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = weakref.proxy(connection)
        self._socket: socket.socket = connection._sock
        # The socket's own file object would keep it open.
        connection._rfile.close()
        self._socket.settimeout(_TICK)
        limits = (connection.server.arguments.get(name) or math.inf for name in ("read_timeout", "write_timeout"))
        self._read_limit, self._write_limit = limits

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._wait_for(self._socket.recv_into, buffer, self._read_limit)

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._wait_for(self._socket.send, rest, self._write_limit) :]

    def settimeout(self, seconds: float | None) -> None:
        """PyMySQL's own time-outs were for connecting."""

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.close()
        super().close()

    def _wait_for(self, transfer: Callable[[Any], int], data: Any, limit: float) -> int:
        silence, began = None, time.monotonic()
        while True:
            try:
                return transfer(data)
            except TimeoutError as error:
                if error.errno is not None or time.monotonic() - began > limit:  # TCP's time-out, or the URL's.
                    raise
            if reason := (silence := silence or self._connection.new_silence()).reason_to_give_up():
                self._connection.report_loss(reason)
                raise TimeoutError(reason)


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
