"""Asking Celery's router where a task goes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from celery import Celery, Task
from celery.app import routes
from kombu.entity import Queue, binding
from kombu.transport.virtual.exchange import TopicExchange

Binding: TypeAlias = Queue | binding
"""Has an `exchange` and a `routing_key`."""


def full_route(app: Celery, task_name: str, args: Sequence[Any]) -> dict[str, Any]:
    """The options that `task_routes` give a task, or else those of the default queue."""
    return dict(app.amqp.router.route({}, task_name, args))


def configured_route(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `task_routes` give a task, as they were written. No queue is looked up or created."""
    route = routes.Router(routes.prepare(task.app.conf.task_routes)).lookup_route(task.name, args, kwargs, {}, task)
    return {"queue": route} if isinstance(route, str) else route or {}


def fixed_router(app: Celery, route: dict[str, Any]) -> object:
    """A `router` for `send_task` that always gives `route`."""
    return routes.Router([lambda *_, **__: route], app.amqp.queues, app=app)


def topic_pattern(binding_key: str) -> str:
    """The regular expression for a binding to a topic exchange, such as `task.#`."""
    return str(TopicExchange(None).key_to_pattern(binding_key))
