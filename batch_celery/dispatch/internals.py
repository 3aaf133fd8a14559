"""The undocumented parts of Celery, Kombu and Billiard that we use. tests/dispatch/test_contract.py pins each one."""

from collections.abc import Callable
from typing import Any

import billiard.common
import kombu.message
import kombu.serialization
import kombu.transport
from celery import Celery
from celery.exceptions import WorkerShutdown, WorkerTerminate
from celery.worker import state


def register_transport(scheme: str, path: str) -> None:
    kombu.transport.TRANSPORT_ALIASES[scheme] = path


def slots(worker: Any) -> int:
    return int(getattr(worker, "max_concurrency", None) or worker.pool.num_processes or 1)


def spawns(worker: Any) -> bool:
    """Whether pool processes start as fresh interpreters. On macOS they do so unasked."""
    return bool(worker.pool_start_method != "fork" or billiard.get_start_method() != "fork")


def tasks_in_hand() -> int:
    """How many tasks of any kind this worker is running or has queued for its pool."""
    return len(state.reserved_requests)


def requests() -> list[Any]:
    """Those tasks, and the ones that wait for their ETA."""
    return list(state.requests.values())


def consumed_queues(worker: Any) -> list[str]:
    """Follows `add_consumer` and `cancel_consumer` once the worker is connected."""
    consumer = worker.consumer and worker.consumer.task_consumer
    return sorted([queue.name for queue in consumer.queues] if consumer else worker.app.amqp.queues.consume_from)


def is_connected(worker: Any) -> bool:
    return worker.consumer is not None and worker.consumer.connection is not None


def default_queue(app: Celery, task_name: str) -> str:
    return str(app.amqp.router.route({}, task_name)["queue"].name)


def in_event_loop(worker: Any, callback: Callable[[], None]) -> None:
    """Have the consumer's thread call `callback`. While the broker is down that may be late, or never."""
    if worker.consumer.hub is None:
        callback()
    else:
        worker.consumer.call_soon(callback)


def deliver(worker: Any, headers: dict[str, Any], args: list[Any], serializer: str, done: Callable[..., None]) -> None:
    """Give the worker a task as if its broker had. `done` stands in for both the ack and the reject."""
    content_type, encoding, body = kombu.serialization.dumps([args, {}, {}], serializer)
    message = kombu.message.Message(body=body, content_type=content_type, content_encoding=encoding, headers=headers)
    worker.consumer.strategies[headers["task"]](message, None, done, done, ())


def before_soft_shutdown(worker: Any, callback: Callable[[], None]) -> None:
    """On SIGQUIT, Celery's own signal comes only after the tasks have been killed."""
    worker.wait_for_soft_shutdown = _preceded_by(callback, worker.wait_for_soft_shutdown)


def before_control_commands(worker: Any, callback: Callable[[], None]) -> None:
    """Call `callback` before `inspect`, `revoke` and the like look at the worker's requests."""
    for step in worker.consumer.steps:
        if hasattr(step, "box"):
            step.box.node.dispatch = _preceded_by(callback, step.box.node.dispatch)


def rename_request(request: Any, task_id: str, name: str, argsrepr: str, args: list[Any]) -> None:
    if state.requests.pop(request.id, None) is not None:
        state.requests[task_id] = request
    request.id, request.name, request._argsrepr, request._args = task_id, name, argsrepr, args


def sends_task_events(request: Any) -> bool:
    eventer = request.eventer
    return bool(eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups))


def success_of(traced: Any) -> dict[str, Any] | None:
    """The fields of the task-succeeded event for what a tracer returned, or None if the task did not succeed."""
    _, failure, runtime, result = traced
    return None if failure else {"result": result, "runtime": runtime}


def is_shutdown(error: BaseException) -> bool:
    """Whether a signal raised this, as opposed to user code calling sys.exit()."""
    signalled = billiard.common.terminate_handler_fired()
    return bool(signalled) or isinstance(error, WorkerShutdown | WorkerTerminate | KeyboardInterrupt)


def exception_of(exc_info: Any) -> BaseException:
    return getattr(exc_info.exception, "exc", exc_info.exception)  # type: ignore[no-any-return]


def _preceded_by(callback: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def both(*args: Any, **options: Any) -> Any:
        callback()
        return method(*args, **options)

    return both
