"""The base of a Kombu transport whose queues are in the memory of the process that consumes them."""

import threading
import time
from collections import deque
from contextlib import suppress
from queue import Empty
from typing import Any, TypeAlias

import kombu.transport
from kombu.asynchronous import Hub
from kombu.connection import Connection
from kombu.transport import virtual
from kombu.utils import json

from batch_celery.dispatch.internals import kombu_event_loop

Message: TypeAlias = dict[str, Any]


def register(scheme: str, class_path: str) -> None:
    kombu.transport.TRANSPORT_ALIASES[scheme] = class_path


def decode(json_list: str) -> list[Message]:
    """Read a JSON list of what `OutgoingMessage.encode` returned."""
    messages: list[Message] = json.loads(json_list)
    return messages


def address_of(message: Message) -> tuple[str, str]:
    """The exchange and the routing key that a message was sent to."""
    address = message["properties"]["delivery_info"]
    return address["exchange"], address["routing_key"] or ""


def is_control_exchange(exchange: str) -> bool:
    """Whether it carries remote control commands, or the replies to them."""
    return exchange.endswith(".pidbox")


def is_reply_exchange(exchange: str) -> bool:
    return is_control_exchange(exchange) and exchange.startswith("reply.")


class OutgoingMessage:
    def __init__(self, channel: virtual.Channel, message: Message, exchange: str, routing_key: str) -> None:
        self._channel, self._message, self.exchange, self.routing_key = channel, message, exchange, routing_key

    @property
    def has_task_header(self) -> bool:
        return "task" in self._message["headers"]

    def task_name(self) -> str | None:
        """None if the message is not a task, or if the name cannot be read."""
        name: str | None = self._message["headers"].get("task")
        if name is None:
            with suppress(ValueError, LookupError, TypeError):  # Task protocol 1 has the name in the body.
                name = json.loads(self._message["body"])["task"]
        return name

    def encode(self) -> str:
        """The message as JSON. Call this last and only once, since it changes the body."""
        self._channel._inplace_augment_message(self._message, self.exchange, self.routing_key)
        return str(json.dumps(self._message))


class _Channel(virtual.Channel):
    """Passes each of Kombu's calls on to the transport, which Kombu calls the channel's `connection`."""

    connection: "HookedTransport"
    do_restore = False

    def basic_publish(self, message: Message, exchange: str, routing_key: str, **options: Any) -> None:
        self.connection.publish(OutgoingMessage(self, message, exchange, routing_key))

    def queue_bind(self, queue: str, exchange: str = "", routing_key: str = "", *_: Any, **__: Any) -> None:
        if queue not in self.connection.queues:
            self.connection.bind(queue, exchange, routing_key)

    def queue_delete(self, queue: str, *_: Any, **__: Any) -> None:
        self.connection.delete_queue(queue)

    def basic_consume(self, *args: Any, **options: Any) -> None:
        virtual.Channel.basic_consume(self, *args, **options)
        self.connection.wake()

    def basic_cancel(self, consumer_tag: str) -> None:
        if consumer_tag in self._consumers:
            self.connection.delete_queue(self._tag_to_queue[consumer_tag])
        virtual.Channel.basic_cancel(self, consumer_tag)

    def _get(self, queue: str, timeout: float | None = None) -> Message:
        with suppress(KeyError, IndexError):
            return self.connection.queues[queue].popleft()
        raise Empty

    def _purge(self, queue: str) -> int:
        return 0


class HookedTransport(virtual.Transport):
    """A subclass defines `publish`, `bind` and `unbind`. To deliver a message, it appends to a queue and calls `wake`.

    Its `driver_type` is the scheme of its URL.
    """

    Channel = _Channel
    can_parse_url = True  # Otherwise Kombu would look for a host in the URL, and warn.
    implements = virtual.Transport.implements.extend(
        asynchronous=True, exchange_type=frozenset(["direct", "topic", "fanout"])
    )

    def __init__(self, client: Connection, **options: Any) -> None:
        virtual.Transport.__init__(self, client, **options)
        self.queues: dict[str, deque[Message]] = {}
        self._arrived = threading.Event()
        self._loop: Hub | None = None

    def publish(self, message: OutgoingMessage) -> None:
        raise NotImplementedError

    def bind(self, queue: str, exchange: str, routing_key: str) -> None:
        """Add a new queue to `queues`, if this transport has messages for it."""
        raise NotImplementedError

    def unbind(self, queue: str) -> None:
        """Stop filling a queue that has been removed from `queues`."""
        raise NotImplementedError

    def wake(self) -> None:
        """Have the consumer look at the queues. Any thread may call this."""
        self._arrived.set()
        if (loop := self._loop) is not None:
            kombu_event_loop.call_soon(loop, self._deliver_all)

    def delete_queue(self, queue: str) -> None:
        if self.queues.pop(queue, None) is not None:
            self.unbind(queue)

    def as_uri(self, *_: Any, **__: Any) -> str:
        return f"{self.driver_type}://"

    def register_with_event_loop(self, connection: object, loop: Hub) -> None:
        self._loop = loop
        self.wake()

    def drain_events(self, connection: object, timeout: float | None = None, **_: Any) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._arrived.clear()
            if self._deliver_one():
                return
            if not self._arrived.wait(None if deadline is None else max(0.0, deadline - time.monotonic())):
                raise TimeoutError

    def close_connection(self, connection: object) -> None:
        self._loop = None
        for queue in list(self.queues):
            self.delete_queue(queue)
        virtual.Transport.close_connection(self, connection)

    def _deliver_one(self) -> bool:
        for queue, messages in list(self.queues.items()):
            if messages and queue in self._callbacks:
                self._callbacks[queue](messages.popleft())
                return True
        return False

    def _deliver_all(self) -> None:
        while self._deliver_one():
            pass
