"""`batch://`: a Kombu transport for workers that have no broker. It gives them an event loop, and carries no tasks."""

from queue import Empty
from typing import Any

from kombu.transport import virtual

from batch_celery.errors import BatchError


class NoBroker(BatchError):
    """An ordinary task was sent on `batch://`, where nothing would ever run it."""


class Channel(virtual.Channel):
    do_restore = False

    def basic_publish(self, message: dict[str, Any], exchange: str, routing_key: str, **options: Any) -> None:
        if task := (message.get("headers") or {}).get("task"):
            raise NoBroker(
                f"The task {task!r} cannot be sent, because batch:// runs only batch jobs. Set a real broker URL, or "
                "run the task as a step of a job with task_step()."
            )

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        raise Empty

    def _purge(self, queue: str) -> int:
        return 0


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "batch"
    implements = virtual.Transport.implements.extend(asynchronous=True, exchange_type=frozenset(["direct", "topic"]))

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        """There is no socket to watch."""
