"""Where the app's routes send a task, and in which order its broker delivers."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from celery import Celery

from batch_celery.dispatch.internals import celery_routes
from batch_celery.dispatch.internals.kombu_connection import REDIS, Connection, driver
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.results import describe

log = logging.getLogger("batch_celery")

_REDIS_LAST = 9


def route_of(app: Celery, task_name: str, args: Sequence[Any] = ()) -> dict[str, Any]:
    """The options that `task_routes` give a task."""
    try:
        return celery_routes.full_route(app, task_name, args)
    except Exception as error:
        # A router of the app's may expect arguments that only its own tasks have.
        log.debug("task_routes cannot route %r, so it takes the default queue. %s", task_name, describe(error))
        return {"queue": app.conf.task_default_queue}


def default_queue(app: Celery, task_name: str) -> str:
    """The queue that a task reaches if its sender names none."""
    return queue_of(app, route_of(app, task_name)) or str(app.conf.task_default_queue)


def queue_of(app: Celery, route: Mapping[str, Any]) -> str | None:
    """The queue that a route names, or the first that is bound to its exchange and routing key."""
    if queue := route.get("queue"):
        return str(getattr(queue, "name", queue))
    exchange, key = route.get("exchange"), route.get("routing_key") or ""
    # Celery ignores a lone routing key if the default exchange is a direct one.
    if not exchange and key and app.amqp.default_queue.exchange.type != "direct":
        exchange = app.amqp.default_queue.exchange
    if not exchange:
        return None
    name = getattr(exchange, "name", exchange)
    for queue in app.amqp.queues.values():
        for binding in (queue, *queue.bindings):
            if binding.exchange and binding.exchange.name == name and _delivers(binding, key):
                return str(queue.name)
    return None


def _delivers(binding: celery_routes.Binding, key: str) -> bool:
    """Whether a queue, or one of its bindings, receives the messages that have this routing key."""
    if binding.exchange.type == "topic":
        return re.match(celery_routes.topic_pattern(binding.routing_key), key) is not None
    return bool(binding.exchange.type == "fanout" or binding.routing_key == key)


def ranks_steps_last(app: Celery, jobs: Iterable[JobDefinition]) -> bool:
    """Whether steps of a low priority wait behind the app's own tasks.

    That is so on Redis once any step has a priority, since a task without one has Redis's highest rank.
    """
    has_priorities = any("priority" in step for job in jobs for step in job.graph["steps"].values())
    return has_priorities and driver(app.connection_for_write()) == REDIS


def convert_priority(connection: Connection, priority: int) -> int:
    """Convert a step's priority to a message's, or back. Only Redis delivers the lowest number first."""
    return _REDIS_LAST - min(priority, _REDIS_LAST) if driver(connection) == REDIS else priority
