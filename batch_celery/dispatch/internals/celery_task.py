"""Base classes for our tasks, and looking at the user's."""

import inspect
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, ClassVar, TypeAlias

from celery import Signature, Task, current_app
from celery.local import PromiseProxy, Proxy
from celery.utils.time import maybe_make_aware

TraceResult: TypeAlias = tuple[Any, Any, float | None, str | None]
Tracer: TypeAlias = Callable[[str, list[Any], dict[str, Any], dict[str, Any]], TraceResult]
"""Runs one task in the pool, with its signals and logging. It takes the id, the args, the kwargs and the headers."""

NEVER_REDELIVERED = {
    "acks_on_failure": True,
    "acks_on_failure_or_timeout": True,
    "acks_on_timeout": True,
    "reject_on_worker_lost": False,
    "retry_on_worker_lost": False,
}
"""The options that keep Celery from sending a task again. Their names depend on Celery's version."""


class FixedTask(Task):  # type: ignore[misc]
    """Has the options in `fixed`, whatever the app's defaults and annotations for its own tasks are."""

    fixed: ClassVar[dict[str, Any]] = {"rate_limit": 0}

    @classmethod
    def annotate(cls) -> None:
        super().annotate()
        for name, value in cls.fixed.items():
            setattr(cls, name, value)


class TracedTask(Task):  # type: ignore[misc]
    """The pool calls `around_trace` instead of the task's tracer."""

    _tracer: Tracer | None = None

    def around_trace(
        self, trace: Tracer, task_id: str, args: list[Any], kwargs: dict[str, Any], headers: dict[str, Any]
    ) -> TraceResult:
        return trace(task_id, args, kwargs, headers)

    @property
    def __trace__(self) -> Tracer | None:
        return self._tracer and partial(self.around_trace, self._tracer)

    @__trace__.setter
    def __trace__(self, tracer: Tracer | None) -> None:
        self._tracer = tracer


def success_of(traced: TraceResult) -> dict[str, Any] | None:
    """The fields of the task-succeeded event, or None if the task did not succeed."""
    _, failure, runtime, result = traced
    return None if failure else {"result": result, "runtime": runtime}


def name_of_unbound(task: Any) -> str | None:
    """The name of a task that its decorator has yet to make, or None for anything else.

    Reading `task.name` would make the task and bind it to its app.
    """
    if type(task) is PromiseProxy and not task.__evaluated__():
        (function,), options = task._Proxy__args, task._Proxy__kwargs
        app, name = task._Proxy__local.__self__, options.get("name")
    elif type(task) is Proxy and "fun" in (shared := inspect.getclosurevars(task._Proxy__local).nonlocals):
        app, function, name = current_app, shared["fun"], shared["name"]
    else:
        return None
    return str(name or app.gen_task_name(function.__name__, function.__module__))


def canvas_kind(signature: Signature) -> str | None:
    """Such as "chain" or "group". None for the signature of one task."""
    return signature.subtask_type or None


def task_of(signature: Signature) -> Task:
    """Raises NotRegistered if the app has no such task."""
    return signature.type


def eta_timestamp(eta: datetime) -> float:
    """The time that Celery takes an ETA to mean, even one that has no time zone."""
    return float(maybe_make_aware(eta).timestamp())
