"""Continuation: a pool process that has ended a unit claims the next one itself.

That saves the round trip through the main process, which costs more than a short unit's SQL. Each unit is still a
Celery task, with its own id, signals and events. The main process holds one request for all of them, and renames it to
the task that is running. `batch_continuation = False` turns all of this off.

`install` is the only entry point. The engine's side is the `Reserver` protocol.
"""

from batch_celery.dispatch.continuation.bootstep import install

__all__ = ["install"]
