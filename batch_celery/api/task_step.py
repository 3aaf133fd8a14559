"""An existing Celery task as a step."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Unpack

from celery import Signature, signals, states
from celery.app import routes
from celery.utils.time import maybe_make_aware

from batch_celery.errors import DefinitionError, NotStorable, StepError
from batch_celery.model import codec, limits
from batch_celery.model.items import resolve
from batch_celery.model.steps import StepOptions, Tasklet
from batch_celery.runtime.context import StepContext, running
from batch_celery.runtime.tolerance import Interrupted

_NAP = 0.1
_INHERITED = ("queue", "priority", "time_limit", "soft_time_limit")


def task_step(
    task: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    **options: Unpack[StepOptions],
) -> Tasklet:
    """Run a task, or a signature of one, inside the step's own slot. An argument may be a `Param` or `fn(ctx)`.

    Its result is kept as `ctx.state["result"]` if it is JSON. The step has the task's own queue and time limits.
    """
    chosen: Mapping[str, Any] = {}
    if isinstance(task, Signature):
        if task.subtask_type:
            raise DefinitionError(f"task_step takes one task, but got a {task.subtask_type}. Use Flow and Split.")
        chosen = task.options
        task, args, kwargs = task.type, (*args, *task.args), {**task.kwargs, **(kwargs or {})}
    if not hasattr(task, "apply"):
        raise DefinitionError(f"task_step takes a Celery task, but got {task!r}. For a function, use @tasklet.")

    def call(ctx: StepContext) -> None:
        named = {key: resolve(value, ctx) for key, value in (kwargs or {}).items()}
        signals.task_retry.connect(_wait_for_retry)
        try:
            result = task.apply([resolve(value, ctx) for value in args], named, throw=False)
        except Interrupted:
            return
        if isinstance(result.result, BaseException) and result.state != states.SUCCESS:
            raise result.result
        if result.state != states.SUCCESS:
            raise StepError(f"The task {task.name!r} ended as {result.state}, so its step has not done its work.")
        with suppress(NotStorable):
            ctx.state["result"] = codec.loads(codec.dumps(result.result, limit=limits.STATE_BYTES // 2))

    route = routes.Router(routes.prepare(task.app.conf.task_routes)).lookup_route(
        task.name, args, kwargs or {}, {}, task
    )
    route = {"queue": route} if isinstance(route, str) else route or {}
    found = {key: chosen.get(key) or _own(task, key) or route.get(key) for key in _INHERITED}
    inherited: Any = {key: getattr(value, "name", value) for key, value in found.items() if value}
    return Tasklet(name or task.name.rpartition(".")[2], call, **inherited | options)


def _own(task: Any, option: str) -> Any:
    """An option of the task itself. An app-wide default applies to the step anyway."""
    value = getattr(task, option, None)
    return None if value == task.app.conf.get(f"task_{option}", task.app.conf.get(f"task_default_{option}")) else value


def _wait_for_retry(request: Any, reason: Any, **_: Any) -> None:
    """`apply` would repeat the task at once, and so use up its retries without the pauses that it asked for."""
    if (ctx := running.get(None)) is None or not request.is_eager:
        return
    when = reason.when or 0
    due = maybe_make_aware(when).timestamp() if isinstance(when, datetime) else time.time() + when
    while not ctx.stopping:
        if (left := due - time.time()) <= 0:
            return
        time.sleep(min(left, _NAP))
    raise Interrupted
