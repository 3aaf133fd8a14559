"""Reading a worker's state, and running code at points where Celery has no signal. For the main process only."""

import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import amqp.exceptions
import billiard
import kombu.message
import kombu.serialization
from celery.concurrency import prefork, solo
from celery.worker import WorkController, state
from kombu.connection import Connection

from batch_celery.dispatch.internals import kombu_event_loop

Worker: TypeAlias = WorkController
"""What Celery passes to a bootstep. Its `app` and `hostname` are documented, so any package may read them."""

ControlQueueLocked = amqp.exceptions.ResourceLocked
"""RabbitMQ still holds the worker's remote control queue for an earlier connection."""


def slots(worker: Worker) -> int:
    """How many tasks the worker can run at once."""
    scaler = getattr(worker, "autoscaler", None)
    try:
        return int((scaler.max_concurrency if scaler else worker.pool.num_processes) or 1)
    except AttributeError:  # The pool has stopped, and the heartbeat goes on a little longer.
        return int(worker.concurrency or 1)


def is_in_test(worker: Worker) -> bool:
    """Whether Celery's `start_worker` has started it, as the fixture `celery_worker` does."""
    return any(kind.__module__ == "celery.contrib.testing.worker" for kind in type(worker).__mro__)


def in_test_signals() -> tuple[Any, Any]:
    """What that worker sends in place of `worker_ready`, and when the fixture ends."""
    from celery.contrib.testing import worker

    return worker.test_worker_started, worker.test_worker_stopped


def fork_beside_pool(worker: Worker, work: Callable[[], None]) -> Any:
    """Start a process for `work`, set up as those of the pool are. It ends with the calling thread."""

    def main() -> None:
        prefork.process_initializer(worker.app, worker.hostname)
        try:
            work()
        finally:
            prefork.process_destructor(os.getpid(), 0)

    process = billiard.Process(target=main, name="BatchSpareSlot", daemon=True)
    process.start()
    return process


def reserved_count() -> int:
    """How many tasks of any kind this worker is running or has queued for its pool."""
    return len(state.reserved_requests)


def time_limits(worker: Worker) -> tuple[float | None, float | None]:
    """The hard and the soft time limit, from the command line or the settings."""
    return worker.time_limit, worker.soft_time_limit


def limits_tasks_per_child(worker: Worker) -> bool:
    return bool(worker.max_tasks_per_child)


def has_pool_processes(worker: Worker) -> bool:
    return isinstance(worker.pool, prefork.TaskPool)


def pool_blocks_consumer(worker: Worker) -> bool:
    """Whether the consumer's thread is waiting for the pool right now."""
    if isinstance(worker.pool, solo.TaskPool):  # It runs its task in the consumer's thread.
        return bool(state.active_requests)
    # Without the event loop, giving a task to a full pool blocks.
    return not worker.use_eventloop and reserved_count() > slots(worker)


def spawns(worker: Worker) -> bool:
    """Whether pool processes start as fresh interpreters. On macOS that is the default."""
    method = getattr(worker, "pool_start_method", "fork")  # The setting came with Celery 5.7.
    return bool(method != "fork" or billiard.get_start_method() != "fork")


def import_in_spawned_processes(worker: Worker, modules: Iterable[str]) -> None:
    """Call this from a bootstep. A spawned process imports only `include`, which then lists the modules with tasks."""
    worker.app.conf.include = (*worker.app.conf.include, *modules)


def consumed_queues(worker: Worker) -> list[str]:
    """The queues that the worker reads. Once it is connected, this follows `add_consumer` and `cancel_consumer`."""
    consumer = worker.consumer and worker.consumer.task_consumer
    return sorted([queue.name for queue in consumer.queues] if consumer else worker.app.amqp.queues.consume_from)


def consumer_connections(worker: Worker) -> tuple[Connection | None, Connection | None]:
    """The connections for tasks and for events. Each is None while the worker lacks it."""
    events = worker.consumer.event_dispatcher
    return worker.consumer.connection, events and events.connection


def break_amqp_connections(worker: Worker) -> None:
    """Make the consumer's connections fail at their next use. Nothing is sent to the broker."""
    opened: list[Any] = [each._connection for each in consumer_connections(worker) if each is not None]
    # On gevent, remote control has a connection of its own.
    opened += [step.box.node.channel.connection for step in _control_steps(worker) if step.box.node.channel]
    for connection in opened:
        with suppress(OSError, AttributeError):  # It is closed already.
            connection._transport.sock.shutdown(socket.SHUT_RDWR)


def in_consumer(worker: Worker, callback: Callable[[], None]) -> None:
    """Have the consumer's thread call `callback`. On gevent that may take two seconds."""
    if worker.consumer.hub is None:
        worker.consumer.call_soon(callback)
    else:
        kombu_event_loop.call_soon(worker.consumer.hub, callback)


def in_event_loop(worker: Worker, callback: Callable[[], None]) -> None:
    """Have the event loop call `callback`, or call it now if the worker has none.

    While the broker is down, the event loop may call it late or never.
    """
    if worker.consumer.hub is None:
        callback()
    else:
        kombu_event_loop.call_soon(worker.consumer.hub, callback)


def deliver(
    worker: Worker, headers: dict[str, Any], args: list[Any], serializer: str, done: Callable[..., None]
) -> None:
    """Give the worker a task as if its broker had. `done` is called when the task is acknowledged or rejected."""
    content_type, encoding, body = kombu.serialization.dumps([args, {}, {}], serializer)
    message = kombu.message.Message(body=body, content_type=content_type, content_encoding=encoding, headers=headers)
    worker.consumer.strategies[headers["task"]](message, None, done, done, worker.consumer.on_task_message)


def before_soft_shutdown(worker: Worker, callback: Callable[[], None]) -> None:
    """Call `callback` on SIGQUIT. Celery's own signal comes only after the tasks have been killed."""
    if hasattr(worker, "wait_for_soft_shutdown"):  # Celery 5.4 has no soft shutdown, and sends its signal at once.
        worker.wait_for_soft_shutdown = _preceded_by(callback, worker.wait_for_soft_shutdown)


def before_control_commands(worker: Worker, callback: Callable[[], None]) -> None:
    """Call `callback` before `inspect`, `revoke` and the like look at the worker's requests."""
    for step in _control_steps(worker):
        step.box.node.dispatch = _preceded_by(callback, step.box.node.dispatch)


def around_control_start(worker: Worker, wrapper: Callable[[Callable[[], None]], None]) -> None:
    """At each reconnection, pass `wrapper` the function that starts remote control, instead of calling it."""

    def start(box: Any) -> None:
        try:
            box.start(worker.consumer)
        except amqp.exceptions.ChannelError:
            box.stop(worker.consumer)  # Otherwise each try would leave a channel open.
            raise

    for step in _control_steps(worker):
        step.start = lambda _, box=step.box: wrapper(partial(start, box))


def _control_steps(worker: Worker) -> list[Any]:
    """The bootstep that listens for remote control, unless that is turned off."""
    return [step for step in worker.consumer.steps if hasattr(step, "box")]


def _preceded_by(callback: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def both(*args: Any, **options: Any) -> Any:
        callback()
        return method(*args, **options)

    return both
