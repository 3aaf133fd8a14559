"""PyMySQL's connection."""

import io
import math
import socket
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import pymysql  # type: ignore[import-untyped]
from pymysql.constants import SERVER_STATUS  # type: ignore[import-untyped]

from batch_celery.db.drivers.remote import Server
from batch_celery.db.drivers.unread import OpenCursors, Resumable
from batch_celery.db.mysql import cursors, packets, tls
from batch_celery.db.mysql.driver import MySQLDriver

_TICK = 0.2


class _StreamingCursor(Resumable, pymysql.cursors.SSCursor):  # type: ignore[misc]
    def execute(self, query: Any, args: Any = None) -> Any:
        count = super().execute(query, args)
        self.connection.streams.add(self)
        return count


class Connection(pymysql.Connection, MySQLDriver):  # type: ignore[misc]
    failure = pymysql.Error
    plain_cursor = pymysql.cursors.Cursor
    _sock: Any

    def __init__(self, **arguments: Any) -> None:
        self.streams = OpenCursors()
        super().__init__(**arguments)

    @classmethod
    def open_with(cls, server: Server, arguments: dict[str, Any], timeout: float) -> Self:
        # PyMySQL's connect_timeout does not cover the server's greeting.
        timeout = arguments.get("connect_timeout", timeout)
        limits = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), timeout)
        self = cls(**tls.for_pymysql(arguments) | limits | {"autocommit": True})
        self.server, self.routines = server, server.routines
        self._sock = _WatchedSocket(self)
        self._rfile = io.BufferedReader(self._sock)
        return self

    def cursor(self, cursor: Any = None) -> Any:
        return cursors.open_on(self, _StreamingCursor if cursor is pymysql.cursors.SSCursor else cursor)

    def query(self, sql: Any, unbuffered: bool = False) -> Any:
        packets.check_size(self, sql)
        return super().query(sql, unbuffered)

    def commit(self) -> None:
        self.before_commit()
        super().commit()

    def rollback(self) -> None:
        self.before_rollback()
        super().rollback()

    def server_has_transaction(self) -> bool:
        return bool(self.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS)

    def refresh_status(self) -> None:
        self.send("DO 0")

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
