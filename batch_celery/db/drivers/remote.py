"""What connections to a server have in common. They can go silent, and their sessions can outlive them."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

from batch_celery.db import forking
from batch_celery.db.drivers.base import Driver, Routines
from batch_celery.db.drivers.silence import Answer, Bounds, Silence, time_left, time_limit
from batch_celery.model.raising import contextmanager

log = logging.getLogger("batch_celery")

_heartbeat: ContextVar["tuple[Server | None, Callable[[], float]]"] = ContextVar(
    "batch_heartbeat", default=(None, lambda: -math.inf)
)


@contextmanager
def sharing_heartbeat(server: "Server | None", beaten_at: Callable[[], float]) -> Iterator[None]:
    """Tell the connections that this thread lends to steps when their node's heartbeat last reached `server`.

    A recent heartbeat shows that the server is up, even if it accepts no new connection.
    """
    token = _heartbeat.set((server, beaten_at))
    try:
        yield
    finally:
        _heartbeat.reset(token)


class RemoteDriver(Driver):
    """A connection to a server. A driver for a new database implements the methods that raise NotImplementedError."""

    failure: ClassVar[type[Exception]]
    """The base class of the driver's errors."""
    server: "Server"
    session: Hashable = None
    """Identifies this connection's session on the server, even across a restart of the server."""
    tags: tuple[str, str] | None = None

    @classmethod
    def open_to(cls, server: "Server", timeout: float) -> "RemoteDriver":
        raise NotImplementedError

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        """Whether a new connection failed because the server said no, and not because it is out of reach."""
        raise NotImplementedError

    def set_up(self) -> None:
        """Give a new connection READ COMMITTED and our other settings, and set `session`."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    if TYPE_CHECKING:  # The driver's own class has this.

        def cursor(self, *arguments: Any, **options: Any) -> Any: ...

    def rows(self, query: str, *values: object) -> list[Any]:
        """Run a query whose parameters are written %s."""
        with closing(self.cursor()) as cursor:
            cursor.execute(query, values or None)
            return list(cursor.fetchall())

    def tag(self, node: str, holder: str) -> None:
        """Mark the session with the tag of its node, and with the longer tag of its process or claim."""
        raise NotImplementedError

    def works_for(self, other: Any) -> bool:
        """Whether the server is busy with a statement of the connection `other`."""
        raise NotImplementedError

    def end_session(self, session: Hashable) -> None:
        """End the session of another connection, if it still exists and this user may."""
        raise NotImplementedError

    def end_tagged(self, tag: str) -> None:
        """End all other sessions that have this tag."""
        raise NotImplementedError

    def is_pooled(self) -> bool:
        """Whether a pooler, such as PgBouncer, stands between it and the server."""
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
            with self.server.probe() as other:
                connected = True
                return Answer.WORKING if other.works_for(self) else Answer.NOT_WORKING
        except self.failure as error:
            # A pooler that has no free connection accepts the client, and then keeps its query waiting.
            is_full = self.is_pooled() if connected else self.is_refusal(error)
        # A user's long query is not given up just because the server accepts no new connection.
        return Answer.WORKING if self.lent and (is_full or self._gets_heartbeats()) else Answer.NONE

    def _gets_heartbeats(self) -> bool:
        server, beaten_at = self._heartbeat
        is_same = server is not None and server.address == self.server.address
        return is_same and time.monotonic() - beaten_at() < self.server.bounds.answer_within


class ListeningDriver(RemoteDriver):
    """A connection that can hear notifications. Only `listen` waits for the server."""

    def listen(self, channels: Iterable[str]) -> int:
        """Start to listen, and return the server's process id for this session."""
        raise NotImplementedError

    def send_ping(self) -> None:
        raise NotImplementedError

    def take_input(self, *, pinged: bool) -> bool:
        """Read and drop whatever has arrived. Returns whether that included the answer to a ping."""
        raise NotImplementedError

    def fileno(self) -> int:
        raise NotImplementedError


class Server:
    """What the connections of one SQLAlchemy engine share.

    An *orphan* is the session of a connection that we have lost. The server may not have noticed the loss, and then
    keeps the session's locks.
    """

    def __init__(self, name: str, address: object, bounds: Bounds, driver: type[RemoteDriver]) -> None:
        self.name, self.bounds, self.driver = name, bounds, driver
        self.address = address
        """Equal for all databases of one server."""
        self.arguments: dict[str, Any] = {}
        self.routines = Routines()
        self.read_only_at = -math.inf
        """When a connection was last found to be read-only. Older ones may lead to a demoted primary."""
        self._orphans: dict[Hashable, int] = {}
        """Each orphan, with the id of the process that lost it. A forked child leaves its parent's orphans alone."""

    def connect(self) -> RemoteDriver:
        if time_left() == math.inf:
            return self.driver.open_to(self, self.bounds.answer_within)
        # Connect in a thread. A driver's own time-out does not cover the name lookup, and is at least 2 s for each of
        # PostgreSQL's hosts.
        opened: Future[RemoteDriver] = Future()
        threading.Thread(target=self._open, args=(opened,), name="batch-connect", daemon=True).start()
        try:
            return opened.result(max(0.1, time_left()))
        except TimeoutError:
            opened.add_done_callback(lambda late: None if late.exception() else late.result().close())
            raise self.driver.failure("the server did not answer in time") from None

    @contextmanager
    def probe(self) -> Iterator[RemoteDriver]:
        """A new connection for one question. Those in the pool may have gone silent too."""
        with closing(self.connect()) as connection, time_limit(self.bounds.answer_within):
            yield connection

    def add_orphan(self, session: Hashable) -> None:
        """Have a lost session ended: before this process next uses the database, or else in the background."""
        if session is not None:
            self._orphans[session] = os.getpid()
            threading.Thread(target=self._end_in_background, args=(session,), name="batch-orphan", daemon=True).start()

    def end_orphans(self, end: Callable[[Hashable], None]) -> None:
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

    def _end_in_background(self, session: Hashable) -> None:
        while True:
            time.sleep(self.bounds.ask_after)
            if session not in self._orphans:
                return
            with forking.background_work.taken(), suppress(self.driver.failure), self.probe() as connection:
                self.end_orphans(connection.end_session)
