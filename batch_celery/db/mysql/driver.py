"""What the connections of PyMySQL and mysqlclient have in common."""

import re
import uuid
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, ClassVar, Self

from batch_celery.db.drivers.effects import ChangeScope
from batch_celery.db.drivers.remote import RemoteDriver, Server
from batch_celery.db.drivers.unread import OpenCursors
from batch_celery.db.mysql import packets, tls
from batch_celery.db.mysql.settings import LOCK_WAIT
from batch_celery.db.mysql.syntax import SYNTAX
from batch_celery.model.raising import contextmanager

_NO_SUCH_THREAD, _KILL_DENIED, _LOCK_TIMEOUT, _DEADLOCK, _TLS_FAILED = 1094, 1095, 1205, 1213, 2026
_OFFERS_TLS = 0x800  # One of the server's capabilities.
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


class MySQLDriver(RemoteDriver):
    """A subclass calls `note` and `note_failure` from its cursors; see `cursors`."""

    syntax = SYNTAX
    plain_cursor: ClassVar[Any]
    """The driver's own class of cursor."""
    session: tuple[int, str, str] | None = None
    streams: OpenCursors
    max_packet = packets.HIGHEST_LIMIT
    # The driver's own class has these.
    OperationalError: ClassVar[Any]
    open: Any
    server_capabilities: int
    get_server_info: Callable[[], str]

    _usual: dict[str, Any]
    _time_limit = ""
    """The variable that limits a statement's time."""
    _users_limit: Any = 0
    _aborted_by: tuple[Any, ...] | None = None
    """The error with which the server rolled back the transaction. It is kept until the caller rolls back too."""

    @classmethod
    def open_with(cls, server: Server, arguments: dict[str, Any], timeout: float) -> Self:
        """Connect in autocommit. `arguments` may have an `ssl_mode`."""
        raise NotImplementedError

    def server_has_transaction(self) -> bool:
        """What the server said with its last answer that was not an error."""
        raise NotImplementedError

    def may_have_had_transaction(self) -> bool:
        """Whether one was open before the statement that has just failed."""
        return self.server_has_transaction()

    def refresh_status(self) -> None:
        """An error does not say whether a transaction is open, so find that out."""
        raise NotImplementedError

    @classmethod
    def default_arguments(cls) -> dict[str, object]:
        return {"charset": "utf8mb4"}

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        return isinstance(error, cls.OperationalError) and error.args[0] not in _CLIENT_ERRORS

    @classmethod
    def open_to(cls, server: Server, timeout: float) -> Self:
        arguments = tls.with_mode(server.arguments)
        self = cls.open_with(server, arguments, timeout)
        # Depending on their versions, both drivers take TLS for optional, and PREFERRED for DISABLED.
        offers_tls = self.server_capabilities & _OFFERS_TLS
        if tls.is_required(arguments) and not offers_tls:
            self.close()
            raise cls.OperationalError(_TLS_FAILED, "The URL asks for TLS, which the server does not offer")
        if arguments.get("ssl_mode") == tls.PREFERRED and offers_tls:
            self.close()
            return cls.open_with(server, arguments | {"ssl_mode": tls.REQUIRED}, timeout)
        return self

    def set_up(self) -> None:
        self._time_limit = "max_statement_time" if "MariaDB" in self.get_server_info() else "max_execution_time"
        ((self._users_limit, self.max_packet),) = self.send(
            f"SELECT @@{self._time_limit}, @@max_allowed_packet LIMIT 1"
        )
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
        self.streams.set_aside()
        with self.plain_cursor(self) as cursor:
            cursor.execute(statement, args)
            return cursor.fetchall()

    def note(self, statement: str, parameters: Any = None) -> None:
        if self._aborted_by and not _ENDS_TRANSACTION.match(statement):
            raise self.OperationalError(*self._aborted_by)
        self._aborted_by = None
        super().note(statement, parameters)

    def note_failure(self, error: Exception) -> None:
        """After a deadlock, make statements fail until the rollback, as PostgreSQL does.

        MySQL has already ended the transaction, so each further statement would commit by itself.
        """
        if error.args[0] in (_DEADLOCK, _LOCK_TIMEOUT) and self.may_have_had_transaction():
            self.refresh_status()
            self._aborted_by = None if self.has_transaction() else error.args

    def before_commit(self) -> None:
        if self._aborted_by:
            raise self.OperationalError(*self._aborted_by)

    def before_rollback(self) -> None:
        self._aborted_by = None

    def begin_statement(self) -> str:
        if self.altered:
            self.send("SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE")
        return "START TRANSACTION"  # Under sql_mode ORACLE, BEGIN opens a block.

    def has_transaction(self) -> bool:
        return bool(self._aborted_by or self.server_has_transaction())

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
        except self.failure:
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

    def works_for(self, other: "MySQLDriver") -> bool:
        assert other.session is not None
        busy = "command <> 'Sleep' AND COALESCE(state, '') NOT IN ('Writing to net', 'Sending to client')"
        return bool(self.send(f"{_SESSIONS} id = %s AND host = %s AND {busy}", other.session[:2]))

    def end_session(self, session: Hashable) -> None:
        is_same = "id = %s AND host = %s AND (host REGEXP ':[0-9]+$' OR IS_USED_LOCK(%s) = id)"
        self._kill(self.send(f"{_SESSIONS} {is_same} AND id <> CONNECTION_ID()", session), _KILL_DENIED)

    def end_tagged(self, tag: str) -> None:
        self._kill(self.send(f"{_SESSIONS} IS_USED_LOCK(CONCAT(%s, id)) = id AND id <> CONNECTION_ID()", [tag]))

    def _kill(self, sessions: tuple[tuple[Any, ...], ...], *harmless: int) -> None:
        for (session,) in sessions:
            try:
                self.send(f"KILL {int(session)}")
            except self.failure as error:
                if error.args[0] not in (_NO_SUCH_THREAD, *harmless):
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


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
