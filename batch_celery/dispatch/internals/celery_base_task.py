"""Making and calling a task of the app's base class, outside Celery's tracer."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from billiard.einfo import ExceptionInfo
from celery import Celery, Task
from celery._state import _task_stack
from celery.app.task import Context
from celery.utils.threads import LocalStack

from batch_celery.model.raising import contextmanager

Request: TypeAlias = Context
"""What `task.request` holds."""

TRACE_LOGGER = "celery.app.trace"
"""Logs a task's failure, with the exception as `exc_info` and the texts in the dict `args`."""


def unregistered_task(app: Celery, base: type[Task], attributes: Mapping[str, Any]) -> Task:
    """A task that no message can reach. `task_annotations` do not apply to it."""
    own = {"annotate": classmethod(lambda cls: None), "__module__": __name__, **attributes}
    task = type(base.__name__, (base,), own)()
    task.bind(app)
    type(task).request_stack = LocalStack()
    return task


def local_request(task_id: str, args: list[Any], kwargs: dict[str, Any], **fields: Any) -> Request:
    """The request of a task that runs in the caller's process."""
    return Context(id=task_id, args=args, kwargs=kwargs, is_eager=True, headers={}, delivery_info={}, **fields)


@contextmanager
def running(task: Task, request: Request) -> Iterator[None]:
    """Make `task` the `current_task`, and `request` its request."""
    _task_stack.push(task)
    task.request_stack.push(request)
    try:
        yield
    finally:
        task.request_stack.pop()
        _task_stack.pop()


def exception_info(error: BaseException) -> ExceptionInfo:
    """The `einfo` of an exception that has been raised."""
    return ExceptionInfo((type(error), error, error.__traceback__))


def error_of(traced: tuple[Any, Any, Any, Any]) -> BaseException | None:
    """What the task raised, from the result of its tracer."""
    return traced[1] and traced[1].retval  # type: ignore[no-any-return]


def with_error(traced: tuple[Any, Any, Any, Any], error: Exception, traceback: str) -> tuple[Any, Any, Any, Any]:
    """The result of a failed task's tracer, changed so that the main process gets `error` and `traceback`."""
    try:
        raise error
    except Exception:
        info = exception_info(error)
    info.traceback = traceback
    return (info, *traced[1:])
