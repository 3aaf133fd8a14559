"""Where the app's routes send a task, and in which order its broker delivers."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from celery import Celery
from kombu.transport.virtual.exchange import TopicExchange

from batch_celery.dispatch import broker
from batch_celery.model.results import describe

log = logging.getLogger("batch_celery")

_REDIS_LAST = 9


def default_queue(app: Celery, task_name: str) -> str:
    """The queue that a task reaches if its sender names none."""
    try:
        route = app.amqp.router.route({}, task_name)
    except Exception as error:
        # A router of the app's may expect arguments that only its own tasks have.
        log.warning("task_routes cannot route %r, so it takes the default queue. %s", task_name, describe(error))
        route = {}
    return queue_of(app, route) or str(app.conf.task_default_queue)


def queue_of(app: Celery, route: Mapping[str, Any]) -> str | None:
    """The queue that a route names, or the first that is bound to its exchange and routing key."""
    if queue := route.get("queue"):
        return str(getattr(queue, "name", queue))
    if not (exchange := route.get("exchange")):
        return None
    name, key = getattr(exchange, "name", exchange), route.get("routing_key") or ""
    for queue in app.amqp.queues.values():
        for binding in (queue, *queue.bindings):
            if binding.exchange and binding.exchange.name == name and _delivers(binding, key):
                return str(queue.name)
    return None


def _delivers(binding: Any, key: str) -> bool:
    if binding.exchange.type == "topic":
        return re.match(TopicExchange(None).key_to_pattern(binding.routing_key), key) is not None
    return bool(binding.exchange.type == "fanout" or binding.routing_key == key)


def convert_priority(connection: Any, priority: int) -> int:
    """A step's priority as a message's, or the other way round. Redis alone delivers the lowest number first."""
    return _REDIS_LAST - min(priority, _REDIS_LAST) if broker.driver(connection) == broker.REDIS else priority
