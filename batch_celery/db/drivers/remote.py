"""What connections to a server have in common: they can go silent, and leave a session behind when they do."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, ClassVar

from batch_celery.db import forking
from batch_celery.db.drivers.base import Driver, Routines
from batch_celery.db.drivers.silence import Answer, Bounds, Silence, time_left, time_limit

log = logging.getLogger("batch_celery")

_heartbeat: ContextVar["tuple[Server | None, Callable[[], float]]"] = ContextVar(
    "batch_heartbeat", default=(None, lambda: -math.inf)
)


@contextmanager
def beating_on(server: "Server | None", beaten_at: Callable[[], float]) -> Iterator[None]:
    """Tell the connections of this thread's steps when their node's heartbeat last reached a server."""
    token = _heartbeat.set((server, beaten_at))
    try:
        yield
    finally:
        _heartbeat.reset(token)


class RemoteDriver(Driver):
    failure: ClassVar[type[Exception]]
    server: "Server"
    session: Any = None
    """What tells this connection's session from all others, even after a restart of the server."""
    tags: tuple[str, str] | None = None
    idle_since = 0.0

    @classmethod
    def open_to(cls, server: "Server", timeout: float) -> "RemoteDriver":
        raise NotImplementedError

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        """Whether a new connection failed because the server said no, and not because it is out of reach."""
        raise NotImplementedError

    def set_up(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def tag(self, node: str, holder: str) -> None:
        """Mark the session as a node's, and as one of its processes' or claims'. `holder` starts with `node`."""
        raise NotImplementedError

    def works_for(self, other: Any) -> bool:
        """Whether the server is running a statement of another connection."""
        raise NotImplementedError

    def end_session(self, session: Any) -> None:
        raise NotImplementedError

    def end_tagged(self, tag: str) -> None:
        raise NotImplementedError

    def is_pooled(self) -> bool:
        return False

    def lend(self) -> None:
        super().lend()
        self._heartbeat = _heartbeat.get()  # A step may use its connection in another thread.

    def new_silence(self) -> Silence:
        return Silence(self.server.bounds, self._ask)

    def report_loss(self, reason: str) -> None:
        if self.session is not None and time_left() > 0:
            log.warning("Gave up a connection to %s: %s.", self.server.name, reason)

    def _ask(self) -> Answer:
        if self.session is None:
            return Answer.NOT_WORKING  # Nothing that runs on so new a connection takes long.
        connected = False
        try:
            with self.server.errand() as other:
                connected = True
                return Answer.WORKING if other.works_for(self) else Answer.NOT_WORKING
        except self.failure as error:
            # A pooler with nothing to spare lets a client in, and keeps its query waiting.
            is_full = self.is_pooled() if connected else self.is_refusal(error)
        # A server that is there, but takes no new connection, is no reason to end a user's long query.
        return Answer.WORKING if self.lent and (is_full or self._gets_heartbeats()) else Answer.NONE

    def _gets_heartbeats(self) -> bool:
        server, beaten_at = self._heartbeat
        is_same = server is not None and server.address == self.server.address
        return is_same and time.monotonic() - beaten_at() < self.server.bounds.answer_within


class Server:
    """What one engine's connections share.

    An *orphan* is the session of a connection that we have lost. The server may not know that, and keep its locks.
    """

    def __init__(self, name: str, address: object, bounds: Bounds, driver: type[RemoteDriver]) -> None:
        self.name, self.bounds, self.driver = name, bounds, driver
        self.address = address
        """Equal for all databases of one server."""
        self.arguments: dict[str, Any] = {}
        self.routines = Routines()
        self.read_only_at = -math.inf
        """When a connection was last found to be read-only. Older ones may lead to a demoted primary."""
        self._orphans: dict[Any, int] = {}
        """With the process that lost each. A forked child leaves its parent's alone."""

    def connect(self) -> RemoteDriver:
        if time_left() == math.inf:
            return self.driver.open_to(self, self.bounds.answer_within)
        # A driver's own time-out leaves out the name lookup, and is at least 2 s for each of PostgreSQL's hosts.
        opened: Future[RemoteDriver] = Future()
        threading.Thread(target=self._open, args=(opened,), name="batch-connect", daemon=True).start()
        try:
            return opened.result(max(0.1, time_left()))
        except TimeoutError:
            opened.add_done_callback(lambda late: None if late.exception() else late.result().close())
            raise self.driver.failure("the server did not answer in time") from None

    @contextmanager
    def errand(self) -> Iterator[RemoteDriver]:
        """A new connection for one question. Those in the pool may have gone silent too."""
        with closing(self.connect()) as connection, time_limit(self.bounds.answer_within):
            yield connection

    def disown(self, session: Any) -> None:
        """Have a session ended, before this process next uses the database or else in the background."""
        if session is not None:
            self._orphans[session] = os.getpid()
            threading.Thread(target=self._persist, args=(session,), name="batch-orphan", daemon=True).start()

    def end_orphans(self, end: Callable[[Any], None]) -> None:
        for session, pid in self._orphans.copy().items():
            if pid == os.getpid():
                end(session)
            self._orphans.pop(session, None)

    def forget_orphans(self) -> None:
        self._orphans.clear()

    def _open(self, opened: "Future[RemoteDriver]") -> None:
        try:
            opened.set_result(self.driver.open_to(self, self.bounds.answer_within))
        except Exception as error:
            opened.set_exception(error)

    def _persist(self, session: Any) -> None:
        while True:
            time.sleep(self.bounds.ask_after)
            if session not in self._orphans:
                return
            with forking.background_work.taken(), suppress(self.driver.failure), self.errand() as connection:
                self.end_orphans(connection.end_session)
