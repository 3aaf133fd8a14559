"""An existing Celery task as a step."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Unpack

from celery import Signature, Task, signals, states
from celery.exceptions import NotRegistered, Retry

from batch_celery.dispatch import routing
from batch_celery.dispatch.internals import celery_routes, celery_task
from batch_celery.errors import DefinitionError, NotStorable, StepError
from batch_celery.model import codec, limits
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import resolve
from batch_celery.model.steps import StepOptions, Tasklet
from batch_celery.runtime.context import running
from batch_celery.runtime.interruptions import Interrupted

_STOP_CHECK_INTERVAL = 0.1
_INHERITED = ("queue", "priority", "time_limit", "soft_time_limit")


@dataclass(frozen=True, repr=False)
class TaskStep(Tasklet):
    inherit: Callable[[], dict[str, Any]] = dict

    def _late_options(self) -> dict[str, Any]:
        inherited = self.inherit()
        checked = replace(self, **inherited)
        return {option: getattr(checked, option) for option in inherited}


class _LazyTask:
    """A task or a signature, whose name is known at once and whose task is read only when it is needed.

    Reading any attribute of a task binds it to the app's settings, which may not be complete yet. Reading one of a
    shared task binds all of the app's tasks.
    """

    def __init__(self, given: Task | Signature) -> None:
        self._given = given
        # isinstance would read `__class__`, and so bind the task.
        self.signature = given if issubclass(type(given), Signature) else None
        if self.signature is None:
            name = celery_task.name_of_unbound(given) or (hasattr(given, "apply") and given.name)
        elif kind := celery_task.canvas_kind(given):
            raise DefinitionError(f"task_step takes one task, but got a {kind}. Use Flow and Split.")
        else:
            name = given.task
        if not name:
            raise DefinitionError(f"task_step takes a Celery task, but got {given!r}. For a function, use @tasklet.")
        self.name: str = name

    @property
    def task(self) -> Task:
        try:
            return self._given if self.signature is None else celery_task.task_of(self.signature)
        except NotRegistered:
            raise DefinitionError(
                f"task_step got a signature of {self.name!r}, but there is no such task. Import its module."
            ) from None


def task_step(
    task: Task | Signature,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    **options: Unpack[StepOptions],
) -> Tasklet:
    """Run a task, or a signature of one, inside the step's own slot. An argument may be a `Param` or `fn(ctx)`.

    Its result is kept as `ctx.state["result"]` if it is JSON. The step has the task's own queue and time limits.
    """
    found = _LazyTask(task)
    if found.signature is not None:
        args, kwargs = (*args, *found.signature.args), {**found.signature.kwargs, **(kwargs or {})}

    def call(ctx: StepContext) -> None:
        named = {key: resolve(value, ctx) for key, value in (kwargs or {}).items()}
        signals.task_retry.connect(_wait_for_retry)
        try:
            result = found.task.apply([resolve(value, ctx) for value in args], named, throw=False)
        except Interrupted:
            return
        if isinstance(result.result, BaseException) and result.state != states.SUCCESS:
            raise result.result
        if result.state != states.SUCCESS:
            raise StepError(f"The task {found.name!r} ended as {result.state}, so its step has not done its work.")
        with suppress(NotStorable):
            ctx.state["result"] = codec.loads(codec.dumps(result.result, limit=limits.STATE_BYTES // 2))

    def inherit() -> dict[str, Any]:
        return {key: value for key, value in _options_of(found, args, kwargs or {}).items() if key not in options}

    return TaskStep(name or found.name.rpartition(".")[2], call, inherit=inherit, **options)


def _options_of(found: _LazyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The queue, priority and time limits that the task would have had."""
    task, chosen = found.task, found.signature.options if found.signature else {}
    route = celery_routes.configured_route(task, args, kwargs)
    sources = (chosen, {key: _own_option(task, key) for key in _INHERITED}, route)
    options = {key: value for each in reversed(sources) for key in _INHERITED if (value := each.get(key)) is not None}
    options["queue"] = routing.queue_of(task.app, options if "queue" in options else {**route, **chosen})
    if "priority" in options:
        options["priority"] = routing.convert_priority(task.app.connection_for_write(), options["priority"])
    return {key: value for key, value in options.items() if value}


def _own_option(task: Task, option: str) -> Any:
    """An option of the task itself. An app-wide default applies to the step anyway."""
    value = getattr(task, option, None)
    return None if value == task.app.conf.get(f"task_{option}", task.app.conf.get(f"task_default_{option}")) else value


def _wait_for_retry(request: Any, reason: Retry, **_: object) -> None:
    """Wait as long as the task's retry asks. `apply` would repeat the task at once, and so use up its retries."""
    if (ctx := running.get(None)) is None or not request.is_eager:
        return
    when = reason.when or 0
    due = celery_task.eta_timestamp(when) if isinstance(when, datetime) else time.time() + when
    while not ctx.stopping:
        if (left := due - time.time()) <= 0:
            return
        time.sleep(min(left, _STOP_CHECK_INTERVAL))
    raise Interrupted
