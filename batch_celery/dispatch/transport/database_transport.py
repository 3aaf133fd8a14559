"""`batch://`: a Kombu transport for apps that have no broker. It carries events and remote control, and no tasks."""

import logging
import re
from collections import deque
from typing import Any

from celery.exceptions import OperationalError

from batch_celery.dispatch.config import SCHEME
from batch_celery.dispatch.internals import celery_routes, kombu_transport
from batch_celery.dispatch.internals.kombu_connection import Connection
from batch_celery.dispatch.internals.kombu_transport import HookedTransport, Message, OutgoingMessage
from batch_celery.dispatch.transport.link import Link
from batch_celery.dispatch.transport.relay import Relay, Subscription
from batch_celery.errors import BatchError, ConfigurationError, RepositoryUnavailable
from batch_celery.repository.events import COMMAND, EVENT, REPLY

log = logging.getLogger("batch_celery")

_COMMAND_TIMEOUT = 15.0
_BACKLOG = 100_000
_MAX_SIZE = 3_000_000
"""Under the smallest packet limit that a MySQL server has by default."""


class NoBroker(BatchError):
    """An ordinary task was sent on `batch://`, where nothing would ever run it."""


class Transport(HookedTransport):
    """Celery turns mingle and gossip off on a transport that it does not know, so a worker starts without waiting."""

    driver_type = driver_name = SCHEME

    def __init__(self, client: Connection, **options: Any) -> None:
        super().__init__(client, **options)
        self.link = Link.of(client)
        self._event_exchange = self.link.app.conf.event_exchange if self.link else "celeryev"
        self._subscriptions: dict[str, Subscription] = {}

    def publish(self, message: OutgoingMessage) -> None:
        topic = self._topic(message.exchange)
        if topic is None or message.has_task_header:
            name = message.task_name()
            subject = f"The message for {message.routing_key!r}" if name is None else f"The task {name!r}"
            raise NoBroker(
                f"{subject} cannot be sent, because batch:// runs only batch jobs. Set a real "
                "broker URL, or run the task as a step of a job with task_step()."
            )
        if self.link is None:
            if topic == COMMAND:
                raise ConfigurationError("batch:// has no database to use here. Call Batch(app) on this Celery app.")
            return
        text = message.encode()
        if len(text) > _MAX_SIZE:
            refusal = f"batch:// carries messages of up to {_MAX_SIZE:,} bytes, but this {topic} has {len(text):,}."
            if topic == COMMAND:
                raise OperationalError(refusal)
            # If this raised, Celery would keep the message and try again for ever.
            log.warning("%s It was dropped.", refusal)
        elif topic == COMMAND:
            _send_command(self.link.relay, text)
        else:
            self.link.relay.post(topic, text)

    def bind(self, queue: str, exchange: str, routing_key: str) -> None:
        topic = self._topic(exchange)
        if topic is None or self.link is None:
            return
        patterns = {COMMAND: ".*", REPLY: re.escape(routing_key), EVENT: celery_routes.topic_pattern(routing_key)}
        pattern = re.compile(patterns[topic])
        waiting = self.queues[queue] = deque(maxlen=_BACKLOG)

        def receive(messages: list[Message]) -> None:
            for message in messages:
                its_exchange, its_key = kombu_transport.address_of(message)
                if its_exchange == exchange and pattern.fullmatch(its_key):
                    waiting.append(message)
            if waiting:
                self.wake()

        subscription = self._subscriptions[queue] = Subscription(topic, receive)
        self.link.relay.subscribe(subscription)

    def unbind(self, queue: str) -> None:
        subscription = self._subscriptions.pop(queue)
        if self.link is not None and (relay := self.link.running_relay) is not None:
            relay.subscriptions.discard(subscription)

    def _topic(self, exchange: str | None) -> str | None:
        """What an exchange carries, or None if that may be tasks."""
        if exchange and kombu_transport.is_control_exchange(exchange):
            return REPLY if kombu_transport.is_reply_exchange(exchange) else COMMAND
        return EVENT if exchange == self._event_exchange else None


def _send_command(relay: Relay, text: str) -> None:
    """Wait until the command is stored, since its sender needs to know if it was not. Workers send no commands."""
    try:
        relay.send(text, _COMMAND_TIMEOUT)
    except RepositoryUnavailable as error:
        raise OperationalError(str(error)) from error
    except TimeoutError:
        database = relay.repository.live
        raise OperationalError(f"The database {database} took no command in {_COMMAND_TIMEOUT:g} s.") from None
