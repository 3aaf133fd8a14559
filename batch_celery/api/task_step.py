"""An existing Celery task as a step."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Unpack

from celery import Signature, states

from batch_celery.errors import DefinitionError, NotStorable, StepError
from batch_celery.model import codec, limits
from batch_celery.model.items import resolve
from batch_celery.model.steps import StepOptions, Tasklet
from batch_celery.runtime.context import StepContext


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
    if isinstance(task, Signature):
        if task.subtask_type:
            raise DefinitionError(f"task_step takes one task, but got a {task.subtask_type}. Use Flow and Split.")
        task, args, kwargs = task.type, (*args, *task.args), {**task.kwargs, **(kwargs or {})}
    if not hasattr(task, "apply"):
        raise DefinitionError(f"task_step takes a Celery task, but got {task!r}. For a function, use @tasklet.")

    def call(ctx: StepContext) -> None:
        named = {key: resolve(value, ctx) for key, value in (kwargs or {}).items()}
        result = task.apply([resolve(value, ctx) for value in args], named, throw=False)
        if isinstance(result.result, BaseException) and result.state != states.SUCCESS:
            raise result.result
        if result.state != states.SUCCESS:
            raise StepError(f"The task {task.name!r} ended as {result.state}, so its step has not done its work.")
        with suppress(NotStorable):
            ctx.state["result"] = codec.loads(codec.dumps(result.result, limit=limits.STATE_BYTES // 2))

    inherited: Any = {key: value for key in ("queue", "time_limit", "soft_time_limit") if (value := _own(task, key))}
    return Tasklet(name or task.name.rpartition(".")[2], call, **inherited | options)


def _own(task: Any, option: str) -> Any:
    """An option of the task itself. An app-wide default applies to the step anyway."""
    value = getattr(task, option, None)
    return None if value == task.app.conf.get(f"task_{option}") else value
