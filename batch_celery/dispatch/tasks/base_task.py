"""Runs steps and launches under the app's base Task class, which often sets up what the user's code needs.

Our tasks do not inherit from that class. It may be set after they are made, and its retries, acknowledgements, limits
and `Request` must not apply to them. Instead the work is done inside the `__call__` and the hooks of another task.
"""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Generic, NoReturn, TypeVar

from celery import Celery, Task, states
from celery.exceptions import Retry

from batch_celery.dispatch import messages
from batch_celery.dispatch.internals import celery_base_task
from batch_celery.dispatch.internals.celery_base_task import Request
from batch_celery.dispatch.tasks import failures
from batch_celery.engine.framework import Framework
from batch_celery.engine.units import Unit
from batch_celery.errors import ConfigurationError
from batch_celery.model.results import causes, describe
from batch_celery.model.shown_errors import shown
from batch_celery.runtime.execute import Around, Report

log = logging.getLogger("batch_celery")

T = TypeVar("T")
U = TypeVar("U")

_METHODS = ("__call__", "before_start", "on_success", "on_failure", "on_retry", "after_return")
_work: ContextVar[Callable[[], object]] = ContextVar("batch_work")


class _Once(Generic[T]):
    """Does its work once, however often the base class calls it, and remembers how that ended."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self.results: list[T] = []
        self.error: BaseException | None = None

    def __call__(self) -> T:
        if self.error is not None:
            raise self.error
        if not self.results:
            try:
                self.results.append(self._work())
            except BaseException as error:
                self.error = error
                raise
        return self.results[0]


def applies(app: Celery) -> bool:
    """Whether the app's base class does anything around a task."""
    return _overrides(app.Task)


def call(
    app: Celery,
    name: str,
    request: Request,
    work: Callable[[], T],
    finish: Callable[[T], U],
    retried: tuple[type[Exception], ...] = (),
) -> U:
    """Run as a task of the base class: `work` inside its `__call__`, then `finish` with the result, then its hooks.

    The base class can raise an error of its own. It cannot change the result of `work`, or hide its error.
    The caller will retry the errors in `retried`.
    """
    if not applies(app):
        return finish(work())
    task = _task(app, app.Task, name)
    ids = (request.id, request.args, request.kwargs)
    with celery_base_task.running(task, request):
        try:
            result = finish(_inside_call(task, request, _Once(work)))
        except retried as error:
            _call_hook(task.on_retry, error, *ids, celery_base_task.exception_info(error))
            raise
        except Exception as error:
            info = celery_base_task.exception_info(error)
            _call_hook(task.on_failure, error, *ids, info)
            _call_hook(task.after_return, states.FAILURE, error, *ids, info)
            raise
        _call_hook(task.on_success, result, *ids)
        _call_hook(task.after_return, states.SUCCESS, result, *ids, None)
        return result


def run_claim(
    app: Celery,
    framework: Framework,
    task: Task | None,
    unit: Unit,
    run: Callable[[], Report],
    refuse: Callable[[Exception], Report],
) -> Report:
    """An `execute.Around`. `task` is the worker's task, or None under `job.run`."""
    if not applies(app):
        return run()
    once = _Once(run)
    failure = _Once(lambda: failures.error_of(once()))

    def body() -> dict[str, Any]:
        with framework.between_transactions():
            error = failure()
        if error is not None:
            raise error
        return failures.result_of(once())

    name, request = (task.name, task.request) if task else (messages.BROKER_TASK, _local_request(unit))
    try:
        call(app, name, request, body, lambda result: result)
    except Exception as error:
        # If `run` has raised, the last line raises that error again.
        if once.error is None and not once.results:
            return refuse(error)
        if once.results and error is not failure():
            log.error("The app's base Task raised an error after %s had committed.", unit, exc_info=shown(error))
    return replace(once(), error=failure())


def under_job_run(app: Celery, framework: Framework) -> Around:
    return partial(run_claim, app, framework, None)


def _inside_call(task: Task, request: Request, once: _Once[T]) -> T:
    token = _work.set(once)
    try:
        task.before_start(request.id, request.args, request.kwargs)
        task(*request.args, **request.kwargs)
        if once.error is None and not once.results:
            raise ConfigurationError(
                f"The app's base Task, {type(task).__name__}, returned from __call__ without calling self.run. "
                "Have it run the tasks whose names start with 'batch.'."
            )
    except Exception as error:
        if once.error is None:
            raise
        if not any(link is once.error for link in causes(error)):
            log.warning("The app's base Task raised an error of its own too: %s", describe(error))
    finally:
        _work.reset(token)
    return once()


def _call_hook(hook: Callable[..., object], *arguments: object) -> None:
    try:
        hook(*arguments)
    except Exception as error:
        log.error("A hook of the app's base Task raised an error: %s", describe(error))


@lru_cache(maxsize=16)
def _overrides(base: type[Task]) -> bool:
    return any(getattr(base, name) is not getattr(Task, name) for name in _METHODS)


@lru_cache(maxsize=16)
def _task(app: Celery, base: type[Task], name: str) -> Task:
    """One for each process, like any task, since a base class may keep a connection or a client in it."""
    return celery_base_task.unregistered_task(app, base, {"name": name, "run": _run, "retry": _retry})


def _run(task: Task, /, *args: object, **kwargs: object) -> object:
    if (work := _work.get(None)) is None:
        raise ConfigurationError(
            f"The app's base Task, {type(task).__name__}, called self.run in another thread. "
            "Have it run the tasks whose names start with 'batch.' in the thread that calls it."
        )
    return work()


def _retry(
    task: Task,
    args: object = None,
    kwargs: object = None,
    exc: Exception | None = None,
    throw: bool = True,
    eta: object = None,
    countdown: float | None = None,
    *_: object,
    **options: object,
) -> NoReturn:
    """Sends no message. Only the repository decides whether a unit runs again."""
    raise Retry(exc=exc, when=eta or (task.default_retry_delay if countdown is None else countdown)) from exc


def _local_request(unit: Unit) -> Request:
    return celery_base_task.local_request(messages.new_task_id(), [], {}, **messages.labels(unit.offer))
