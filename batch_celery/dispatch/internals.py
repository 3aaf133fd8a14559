"""The undocumented parts of Celery, Kombu and Billiard that we use. tests/dispatch/test_contract.py pins each one."""

import inspect
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import amqp.exceptions
import amqp.spec
import billiard.common
import billiard.pool
import kombu.message
import kombu.serialization
import kombu.transport
from celery import Celery, current_app
from celery.concurrency import prefork, solo
from celery.exceptions import WorkerShutdown, WorkerTerminate
from celery.local import PromiseProxy, Proxy
from celery.worker import state


def register_transport(scheme: str, path: str) -> None:
    kombu.transport.TRANSPORT_ALIASES[scheme] = path


def slots(worker: Any) -> int:
    scaler = getattr(worker, "autoscaler", None)
    return int((scaler.max_concurrency if scaler else worker.pool.num_processes) or 1)


def has_pool_processes(worker: Any) -> bool:
    """In other pools, a request's `worker_pid` may be the id of a thread or a greenlet."""
    return isinstance(worker.pool, prefork.TaskPool)


def pool_blocks_consumer(worker: Any) -> bool:
    """A solo pool runs its task in the consumer. Without the event loop, handing a task to any full pool blocks."""
    if isinstance(worker.pool, solo.TaskPool):
        return bool(state.active_requests)
    return not worker.use_eventloop and tasks_in_hand() > slots(worker)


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


def on_new_connection(app: Celery, adjust: Callable[[Any], None]) -> None:
    """Show `adjust` each connection that the app makes to its broker, before it is opened."""
    connect = app._connection

    def connect_and_adjust(*args: Any, **options: Any) -> Any:
        connection = connect(*args, **options)
        adjust(connection)
        return connection

    app._connection = connect_and_adjust


def consumer_connections(worker: Any) -> tuple[Any, Any]:
    """The connections for tasks and for events. Each is None while the worker lacks it."""
    events = worker.consumer.event_dispatcher
    return worker.consumer.connection, events and events.connection


def ping_redis(connection: Any) -> None:
    with connection.default_channel.conn_or_acquire() as client:
        client.ping()


def ping_amqp(connection: Any, seconds: float) -> None:
    """Asks for the flow of messages that the channel has anyway. Nothing else waits for that answer."""
    # For later waits too, since gevent ignores the transport's read_timeout and write_timeout.
    connection.connection.sock.settimeout(seconds)
    channel = connection.default_channel
    channel.send_method(amqp.spec.Channel.Flow, "b", (True,))
    channel.wait(amqp.spec.Channel.FlowOk)


def hang_up_amqp(worker: Any) -> None:
    """Make the consumer's connections fail at their next use, without a word to the broker."""
    opened = [each._connection for each in consumer_connections(worker) if each is not None]
    # On gevent, remote control has a connection of its own.
    boxes = [step.box for step in worker.consumer.steps if hasattr(step, "box")]
    for connection in (*opened, *(box.node.channel.connection for box in boxes if box.node.channel)):
        with suppress(OSError, AttributeError):  # It is closed already.
            connection._transport.sock.shutdown(socket.SHUT_RDWR)


def name_of_unbound(task: Any) -> str | None:
    """The name of a task that a decorator has yet to make. Any ordinary look at it would bind it to its app."""
    if type(task) is PromiseProxy and not task.__evaluated__():
        (function,), options = task._Proxy__args, task._Proxy__kwargs
        app, name = task._Proxy__local.__self__, options.get("name")
    elif type(task) is Proxy and "fun" in (shared := inspect.getclosurevars(task._Proxy__local).nonlocals):
        app, function, name = current_app, shared["fun"], shared["name"]
    else:
        return None
    return str(name or app.gen_task_name(function.__name__, function.__module__))


def in_consumer(worker: Any, callback: Callable[[], None]) -> None:
    """Like `in_event_loop`, but on gevent too it waits for the consumer, which may take two seconds."""
    worker.consumer.call_soon(callback)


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
    worker.consumer.strategies[headers["task"]](message, None, done, done, worker.consumer.on_task_message)


def before_soft_shutdown(worker: Any, callback: Callable[[], None]) -> None:
    """On SIGQUIT, Celery's own signal comes only after the tasks have been killed."""
    worker.wait_for_soft_shutdown = _preceded_by(callback, worker.wait_for_soft_shutdown)


def before_control_commands(worker: Any, callback: Callable[[], None]) -> None:
    """Call `callback` before `inspect`, `revoke` and the like look at the worker's requests."""
    for step in worker.consumer.steps:
        if hasattr(step, "box"):
            step.box.node.dispatch = _preceded_by(callback, step.box.node.dispatch)


def around_control_start(worker: Any, wrapper: Callable[[Callable[[], None]], None]) -> None:
    """Leave it to `wrapper` when the worker starts to listen for remote control, each time that it reconnects."""

    def start(box: Any) -> None:
        try:
            box.start(worker.consumer)
        except amqp.exceptions.ChannelError:
            box.stop(worker.consumer)  # Or each try would leave a channel open.
            raise

    for step in worker.consumer.steps:
        if hasattr(step, "box"):
            step.start = lambda _, box=step.box: wrapper(partial(start, box))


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


def soft_time_limit_signal() -> int | None:
    """The signal that raises SoftTimeLimitExceeded in this process, if it belongs to a prefork pool."""
    number: int = billiard.pool.SIG_SOFT_TIMEOUT
    return number if signal.getsignal(number) is billiard.pool.soft_timeout_sighandler else None
