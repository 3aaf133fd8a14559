"""The thread that does a process's SQL for `batch://`, so that neither an event loop nor a task waits for it."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from batch_celery.db.listening import ListeningSession
from batch_celery.dispatch.background_loop import BackgroundLoop
from batch_celery.dispatch.internals import kombu_transport
from batch_celery.dispatch.internals.kombu_transport import Message
from batch_celery.dispatch.wakeup import WakeupPipe
from batch_celery.engine.repository import Repository
from batch_celery.repository import events
from batch_celery.repository.events import COMMAND, EVENT, MONITOR, REPLY

LEASE = 20.0
"""Events are stored for this long after a monitor last announced itself, and dropped otherwise."""

_GATHER = 0.1
"""For how many seconds events are collected, so that many go into one row."""
_GATHER_UNWATCHED = 1.0
"""The same, in a process that has to ask the database each time whether there is a monitor."""
_POLL = 0.25
_POLL_FOR_REPLIES = 0.025
_POLL_WHILE_LISTENING = 60.0
_BACKLOG = 20_000
_ROW_SIZE = 500_000


@dataclass(eq=False)
class Subscription:
    topic: str
    deliver: Callable[[list[Message]], None]
    """Called on the relay's thread."""
    since: float = field(default_factory=time.monotonic)


class Relay:
    """Callers only append to queues and take no lock, so a signal may interrupt them anywhere."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.subscriptions: set[Subscription] = set()
        self._outbox: dict[str, deque[str]] = {topic: deque(maxlen=_BACKLOG) for topic in (REPLY, EVENT)}
        self._commands: deque[tuple[str | None, Future[None]]] = deque()
        self._tail: events.Tail | None = None
        self._session = ListeningSession(repository.live)
        self._watched_until = self._announce_at = self._prune_at = self._read_at = self._wrote_at = -math.inf
        self._send_at = math.inf
        self._wakeup = WakeupPipe()
        self._loop = BackgroundLoop("relay of events and remote control", self._work, wait_after_error=0.5)
        self._loop.start()

    def subscribe(self, subscription: Subscription) -> None:
        self.subscriptions.add(subscription)
        self._wakeup.wake()

    def post(self, topic: str, message: str) -> None:
        """Queue an event or a reply, without waiting. During an outage the newest are kept, and stored afterwards."""
        self._outbox[topic].append(message)
        if topic == REPLY or self._send_at == math.inf:
            self._wakeup.wake()

    def send(self, command: str | None, timeout: float) -> None:
        """Wait until the posted messages and then `command` are stored. Raises if that fails or takes too long."""
        stored: Future[None] = Future()
        self._commands.append((command, stored))
        self._wakeup.wake()
        try:
            stored.result(timeout)
        finally:
            stored.cancel()  # A command that was reported as failed must not take effect later.

    def flush(self, timeout: float = 3.0) -> None:
        if self._send_at != math.inf or any(self._outbox.values()):
            with suppress(Exception):  # The thread has logged it.
                self.send(None, timeout)

    def close(self) -> None:
        self.flush()
        self._loop.stop(self._wakeup.wake)
        self._session.close()

    def _work(self) -> float:
        # Take the commands before reading the subscriptions. A caller subscribes to the replies before it sends, so
        # this order opens the tail before any reply can be written.
        waiting = [self._commands.popleft() for _ in range(len(self._commands))]
        try:
            topics = self._read()
            next_write = self._write(topics, now=bool(waiting))
            for command, stored in waiting:
                if stored.set_running_or_notify_cancel():
                    if command is not None:
                        self._append(COMMAND, [command])
                    stored.set_result(None)
        except Exception as error:
            for _, stored in waiting:
                if stored.running() or (not stored.done() and stored.set_running_or_notify_cancel()):
                    stored.set_exception(error)
            raise
        self._wait(min(next_write, self._prune(), self._read_at if topics else math.inf))
        return 0.0

    def _read(self) -> set[str]:
        """Hand new rows to the subscribers, and return the topics that they want."""
        subscriptions = self.subscriptions.copy()
        topics = {subscription.topic for subscription in subscriptions}
        listening = self._listen(topics)
        if not topics:
            self._tail = None
            return topics
        if self._tail is None:
            self._tail = events.Tail(self.repository, min(subscription.since for subscription in subscriptions))
            self._read_at = self._watched_until = -math.inf
            if COMMAND in topics:
                self._look_for_monitor()
        moment = time.monotonic()
        rest = _POLL_WHILE_LISTENING if listening else min(_POLL, self.repository.settings.poll_interval)
        if REPLY in topics:
            rest = _POLL_FOR_REPLIES
        if moment >= self._read_at:
            for topic, text in self._tail.read({*topics, MONITOR}):
                if topic == MONITOR:
                    self._watched_until = moment + LEASE
                for subscription in subscriptions:
                    if subscription.topic == topic:
                        subscription.deliver(kombu_transport.decode(text))
            self._read_at = moment if self._tail.behind else math.inf
        self._read_at = min(self._read_at, moment + rest)
        return topics

    def _listen(self, topics: set[str]) -> bool:
        """Ask the database to notify this process of new rows, and return whether it will."""
        channels = tuple(events.CHANNELS[topic] for topic in sorted(topics - {REPLY}))
        if channels != self._session.channels:
            self._session.close()
            self._session = ListeningSession(self.repository.live, *channels)
        was_listening = self._session.pid is not None
        listening = bool(channels) and self._session.open()
        if listening != was_listening:
            self._read_at = -math.inf
        return listening

    def _write(self, topics: set[str], *, now: bool) -> float:
        """Store what is due, and return when more will be."""
        moment = time.monotonic()
        if EVENT in topics and moment >= self._announce_at:
            self._append(MONITOR, [])
            self._announce_at, self._watched_until = moment + LEASE / 4, moment + LEASE
        self._store_outbox(REPLY)
        if self._outbox[EVENT] and self._send_at == math.inf:
            # A worker learns of a monitor while it reads commands. Other processes must ask, so they wait longer.
            need_not_ask = COMMAND in topics or moment < self._watched_until
            self._send_at = moment + (
                _GATHER if need_not_ask or self._watched_until == -math.inf else _GATHER_UNWATCHED
            )
        if self._send_at != math.inf and (now or moment >= self._send_at):
            posted = len(self._outbox[EVENT])
            if moment >= self._watched_until and COMMAND not in topics:
                self._look_for_monitor()
            if moment < self._watched_until:
                self._store_outbox(EVENT)
            else:
                for _ in range(posted):
                    self._outbox[EVENT].popleft()
            self._send_at = math.inf
            if self._outbox[EVENT]:
                self._wakeup.wake()
        return min(self._send_at, self._announce_at if EVENT in topics else math.inf)

    def _look_for_monitor(self) -> None:
        age = events.monitor_age(self.repository)
        self._watched_until = time.monotonic() + (-LEASE if age is None else LEASE - age)

    def _store_outbox(self, topic: str) -> None:
        outbox = self._outbox[topic]
        left = len(outbox)
        while left > 0:
            messages: list[str] = []
            size = 0
            while len(messages) < left and size < _ROW_SIZE:
                messages.append(outbox.popleft())
                size += len(messages[-1])
            left -= len(messages)
            try:
                self._append(topic, messages)
            except Exception:
                room = _BACKLOG - len(outbox)
                outbox.extendleft(messages[::-1][:room])
                raise

    def _append(self, topic: str, messages: list[str]) -> None:
        events.append(self.repository, topic, f"[{','.join(messages)}]")
        self._wrote_at = time.monotonic()

    def _prune(self) -> float:
        """Delete old rows if that is due, and return when it is due next.

        A process that has written goes on pruning until its last row is gone. So the table stays small with no reader.
        """
        moment = time.monotonic()
        if self._prune_at > self._wrote_at + 1.5 * events.KEEP or self._wrote_at == -math.inf:
            return math.inf
        if moment >= self._prune_at:
            self._prune_at = moment + events.KEEP / 4
            events.prune(self.repository)
        return self._prune_at

    def _wait(self, until: float) -> None:
        seconds = None if until == math.inf else max(0.0, until - time.monotonic())
        if self._wakeup.wait(seconds, None if self._session.pid is None else self._session).notified:
            self._read_at = -math.inf
