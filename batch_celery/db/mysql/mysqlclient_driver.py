"""mysqlclient's connection."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self, TypeVar

import MySQLdb  # type: ignore[import-untyped]
import MySQLdb.connections  # type: ignore[import-untyped]
import MySQLdb.cursors  # type: ignore[import-untyped]
import sqlalchemy as sa

from batch_celery.db.drivers.blocking import BlockingDriver
from batch_celery.db.drivers.call_threads import call_in_thread
from batch_celery.db.drivers.remote import Server
from batch_celery.db.drivers.unread import OpenCursors, Resumable
from batch_celery.db.mysql import cursors, packets, tls
from batch_celery.db.mysql.driver import MySQLDriver

T = TypeVar("T")

_NO_SUCH_SAVEPOINT, _CONNECTION_LOST = 1305, 2013
_BEGIN = b"START TRANSACTION"
# Statements that have one result, and that neither begin nor end a transaction while autocommit is on.
_PLAIN = re.compile(
    rb"[\s(]*(?:SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH|SHOW|DO|SAVEPOINT|RELEASE|ROLLBACK\s+TO|"
    rb"SET(?!.*(?:AUTOCOMMIT|PASSWORD|STATEMENT|DEFAULT\s+ROLE)))\b",
    re.IGNORECASE | re.DOTALL,
)


class Connection(MySQLdb.connections.Connection, MySQLDriver, BlockingDriver):  # type: ignore[misc]
    """mysqlclient hides the server's status. So this follows transactions by their statements, and asks if in doubt."""

    failure = MySQLdb.Error
    plain_cursor = MySQLdb.cursors.Cursor
    _had_transaction = False
    _is_in_doubt = False
    """A statement may have changed `_had_transaction`."""
    _may_have_more_results = False

    def __init__(self, **arguments: Any) -> None:
        self.streams = OpenCursors()
        super().__init__(**arguments)

    @classmethod
    def prepare_engine(cls, engine: sa.Engine) -> None:
        # mysqlclient takes "localhost" for the default Unix socket and ignores the port, so it could reach another
        # server. A `host` in the query is passed on as it is.
        url = engine.url
        if url.host == "localhost" and url.port and not {"host", "unix_socket"} & set(url.query):
            sa.event.listen(engine, "do_connect", lambda dialect, record, _, options: options.update(host="127.0.0.1"))

    @classmethod
    def open_with(cls, server: Server, arguments: dict[str, Any], timeout: float) -> Self:
        arguments = {"connect_timeout": math.ceil(timeout)} | tls.for_mysqlclient(arguments)
        # connect_timeout does not cover the statements that mysqlclient sends as it connects.
        deadline = time.monotonic() + (arguments["connect_timeout"] or math.inf) + 1

        def watch(thread: object) -> None:
            if time.monotonic() > deadline:
                raise cls.lost("the server did not answer in time")

        self = call_in_thread(partial(cls, **arguments | {"autocommit": True}), watch)
        self.server, self.routines = server, server.routines
        self.watch_socket(self.fileno())
        return self

    @classmethod
    def lost(cls, reason: str) -> Exception:
        error: Exception = MySQLdb.OperationalError(_CONNECTION_LOST, reason)
        return error

    def cursor(self, cursorclass: Any = None) -> Any:
        kind = cursorclass or self.cursorclass
        is_streaming = issubclass(kind, MySQLdb.cursors.CursorUseResultMixIn)
        return cursors.open_on(self, _streaming(kind) if is_streaming else kind)

    def query(self, query: str | bytes) -> None:
        packets.check_size(self, query)
        query = query.encode(self.encoding) if isinstance(query, str) else bytes(query)
        self._may_have_more_results = query != _BEGIN and (b";" in query or not _PLAIN.match(query))
        self._is_in_doubt |= self._may_have_more_results
        self._command(partial(super().query, query))
        if query == _BEGIN:
            self._had_transaction, self._is_in_doubt = True, False

    def store_result(self) -> Any:
        return self.call(super().store_result) if self.field_count() else super().store_result()

    def next_result(self) -> int:
        # Every cursor calls this as it closes, even while another one is streaming.
        if self._may_have_more_results and not self.streams and self.open:
            if self.call(super().next_result) == 0:
                return 0
            self._may_have_more_results = False
        return -1

    def discard_result(self) -> None:
        self.call(super().discard_result)

    def commit(self) -> None:
        self.before_commit()
        self._end(super().commit)

    def rollback(self) -> None:
        self.before_rollback()
        self._end(super().rollback)

    def autocommit(self, on: bool) -> None:
        if self.get_autocommit() != bool(on):
            self._is_in_doubt = True
            self._command(partial(super().autocommit, on))

    def ping(self, *reconnect: bool) -> None:
        """It never reconnects, since the new session would have neither our settings nor the step's transaction."""
        self._command(super().ping)

    def select_db(self, db: Any) -> None:
        self.note("USE")
        self._command(partial(super().select_db, db))

    def set_character_set(self, charset: str, *collation: Any, **options: Any) -> None:
        self.note(f"SET NAMES {charset}")
        self._command(partial(super().set_character_set, charset, *collation, **options))

    def close(self) -> None:
        self.close_unless_given_up()

    def close_library(self) -> None:
        if self.open:
            super().close()

    def server_has_transaction(self) -> bool:
        if self.open and (self._is_in_doubt or not self.get_autocommit()):
            with suppress(MySQLdb.OperationalError):  # The next statement will find that the connection is lost.
                self.refresh_status()
        return self._had_transaction

    def may_have_had_transaction(self) -> bool:
        return self._had_transaction or self._is_in_doubt or not self.get_autocommit()

    def refresh_status(self) -> None:
        # Outside a transaction, a savepoint is gone at once. Only MariaDB has @@in_transaction.
        self.send("SAVEPOINT batch_celery_status")
        try:
            self.send("RELEASE SAVEPOINT batch_celery_status")
            self._had_transaction = True
        except MySQLdb.OperationalError as error:
            if error.args[0] != _NO_SUCH_SAVEPOINT:
                raise
            self._had_transaction = False
        self._is_in_doubt = False

    def call(self, native: Callable[[], T]) -> T:
        """`blocking`, with the SQLSTATE on its errors as in PyMySQL."""
        try:
            return self.blocking(native)
        except MySQLdb.Error as error:
            self._is_in_doubt |= self._had_transaction
            with suppress(MySQLdb.Error):
                error.sqlstate = self.sqlstate() if self.open else None
            raise

    def _command(self, native: Callable[[], object]) -> None:
        self.streams.set_aside()
        self.call(native)

    def _end(self, native: Callable[[], object]) -> None:
        self._is_in_doubt = True
        self._command(native)
        self._had_transaction = self._is_in_doubt = False


@cache
def _streaming(base: Any) -> type:
    class StreamingCursor(Resumable, base):  # type: ignore[misc]
        _result: Any

        def execute(self, query: Any, args: Any = None) -> Any:
            count = super().execute(query, args)
            self.connection.streams.add(self)
            return count

        def nextset(self) -> Any:
            self.connection.streams.set_aside()
            if found := super().nextset():
                self.connection.streams.add(self)
            return found

        def set_aside(self) -> None:
            super().set_aside()
            self._result = None

        def _fetch_row(self, size: int = 1) -> Any:
            return self.connection.call(partial(super()._fetch_row, size))

        def _discard(self) -> None:
            if self._result is not None and self.connection.open:
                self.connection.call(self._result.discard)
            self._result = None
            super()._discard()

        def __del__(self) -> None:
            # Otherwise the driver would read the remaining rows, with no bound on its wait.
            with suppress(MySQLdb.Error):
                self.close()

    return StreamingCursor
