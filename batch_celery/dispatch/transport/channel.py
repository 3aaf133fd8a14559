"""`batch://`: a Kombu transport for apps that have no broker. It carries events and remote control, and no tasks."""

import logging
import re
import threading
import time
from collections import deque
from contextlib import suppress
from queue import Empty
from typing import Any

from kombu.exceptions import OperationalError
from kombu.transport import virtual
from kombu.transport.virtual.exchange import TopicExchange
from kombu.utils import json

from batch_celery.dispatch.config import SCHEME
from batch_celery.dispatch.transport.link import Link
from batch_celery.dispatch.transport.relay import Subscription
from batch_celery.errors import BatchError, ConfigurationError, RepositoryUnavailable
from batch_celery.repository.events import COMMAND, EVENT, REPLY

log = logging.getLogger("batch_celery")

_COMMAND_TIMEOUT = 15.0
_BACKLOG = 100_000
_MAX_SIZE = 3_000_000
"""Under the smallest packet limit that a MySQL server has by default."""


class NoBroker(BatchError):
    """An ordinary task was sent on `batch://`, where nothing would ever run it."""


class Inbox:
    """A queue that is bound to one exchange. It exists only in the process that declared it."""

    def __init__(self, transport: "Transport", topic: str, exchange: str, pattern: str) -> None:
        self.transport, self.exchange, self.pattern = transport, exchange, re.compile(pattern)
        self.messages: deque[dict[str, Any]] = deque(maxlen=_BACKLOG)
        self.subscription = Subscription(topic, self._receive)

    def _receive(self, messages: list[dict[str, Any]]) -> None:
        for message in messages:
            address = message["properties"]["delivery_info"]
            if address["exchange"] == self.exchange and self.pattern.fullmatch(address["routing_key"] or ""):
                self.messages.append(message)
        if self.messages:
            self.transport.announce()


class Channel(virtual.Channel):
    connection: "Transport"
    do_restore = False

    def basic_publish(self, message: dict[str, Any], exchange: str, routing_key: str, **options: Any) -> None:
        link, topic = self.connection.link, self.connection.topic(exchange)
        if topic is None or "task" in message["headers"]:
            raise NoBroker(
                f"{_subject(message, routing_key)} cannot be sent, because batch:// runs only batch jobs. Set a real "
                "broker URL, or run the task as a step of a job with task_step()."
            )
        if link is None:
            if topic == COMMAND:
                raise ConfigurationError("batch:// has no database to use here. Call Batch(app) on this Celery app.")
            return
        virtual.Channel._inplace_augment_message(self, message, exchange, routing_key)
        text = json.dumps(message)
        if len(text) > _MAX_SIZE:
            refusal = f"batch:// carries messages of up to {_MAX_SIZE:,} bytes, but this {topic} has {len(text):,}."
            if topic == COMMAND:
                raise OperationalError(refusal)
            log.warning("%s It was dropped.", refusal)  # Celery would keep it, and try again for ever.
            return
        if topic != COMMAND:
            link.relay.post(topic, text)
            return
        # Workers only answer commands. Whoever sends one waits, since they need to know if it went nowhere.
        try:
            link.relay.send(text, _COMMAND_TIMEOUT)
        except RepositoryUnavailable as error:
            raise OperationalError(str(error)) from error
        except TimeoutError:
            database = link.relay.repository.live
            raise OperationalError(f"The database {database} took no command in {_COMMAND_TIMEOUT:g} s.") from None

    def queue_bind(self, queue: str, exchange: str = "", routing_key: str = "", *_: Any, **__: Any) -> None:
        transport = self.connection
        topic = transport.topic(exchange)
        if topic is None or transport.link is None or queue in transport.inboxes:
            return
        patterns = {
            COMMAND: ".*",
            REPLY: re.escape(routing_key),
            EVENT: TopicExchange(self).key_to_pattern(routing_key),
        }
        inbox = transport.inboxes[queue] = Inbox(transport, topic, exchange, patterns[topic])
        transport.link.relay.subscribe(inbox.subscription)

    def queue_delete(self, queue: str, *_: Any, **__: Any) -> None:
        self.connection.drop(queue)

    def basic_consume(self, *args: Any, **options: Any) -> None:
        virtual.Channel.basic_consume(self, *args, **options)
        self.connection.announce()

    def basic_cancel(self, consumer_tag: str) -> None:
        if consumer_tag in self._consumers:
            self.connection.drop(self._tag_to_queue[consumer_tag])
        virtual.Channel.basic_cancel(self, consumer_tag)

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        with suppress(KeyError, IndexError):
            return self.connection.inboxes[queue].messages.popleft()
        raise Empty

    def _purge(self, queue: str) -> int:
        return 0


class Transport(virtual.Transport):
    """Celery turns mingle and gossip off on a transport that it does not know, so a worker starts without waiting."""

    Channel = Channel
    driver_type = driver_name = SCHEME
    can_parse_url = True  # Or Kombu would look for a host in it, and warn.
    implements = virtual.Transport.implements.extend(
        asynchronous=True, exchange_type=frozenset(["direct", "topic", "fanout"])
    )

    def __init__(self, client: Any, **options: Any) -> None:
        virtual.Transport.__init__(self, client, **options)
        self.link = Link.of(client)
        self.inboxes: dict[str, Inbox] = {}
        self._event_exchange = self.link.app.conf.event_exchange if self.link else "celeryev"
        self._arrived = threading.Event()
        self._loop: Any = None

    def as_uri(self, *_: Any, **__: Any) -> str:
        return f"{SCHEME}://"

    def topic(self, exchange: str | None) -> str | None:
        """What an exchange carries, or None if that may be tasks."""
        if exchange and exchange.endswith(".pidbox"):
            return REPLY if exchange.startswith("reply.") else COMMAND
        return EVENT if exchange == self._event_exchange else None

    def announce(self) -> None:
        """Wake whoever delivers messages. Any thread may call this."""
        self._arrived.set()
        if (loop := self._loop) is not None:
            loop.call_soon(self._deliver_all)

    def drop(self, queue: str) -> None:
        inbox = self.inboxes.pop(queue, None)
        if inbox is not None and self.link is not None and (relay := self.link.started) is not None:
            relay.subscriptions.discard(inbox.subscription)

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        self._loop = loop
        self.announce()

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._arrived.clear()
            if self._deliver_one():
                return
            if not self._arrived.wait(None if deadline is None else max(0.0, deadline - time.monotonic())):
                raise TimeoutError

    def close_connection(self, connection: Any) -> None:
        self._loop = None
        for queue in list(self.inboxes):
            self.drop(queue)
        virtual.Transport.close_connection(self, connection)

    def _deliver_one(self) -> bool:
        for queue, inbox in list(self.inboxes.items()):
            if inbox.messages and queue in self._callbacks:
                self._callbacks[queue](inbox.messages.popleft())
                return True
        return False

    def _deliver_all(self) -> None:
        while self._deliver_one():
            pass


def _subject(message: dict[str, Any], routing_key: str) -> str:
    name = message["headers"].get("task")
    if name is None:
        with suppress(ValueError, LookupError, TypeError):  # The first protocol has the name in the body.
            name = json.loads(message["body"])["task"]
    return f"The message for {routing_key!r}" if name is None else f"The task {name!r}"
