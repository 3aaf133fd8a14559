"""What a running unit knows of the process around it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from batch_celery.engine.claims import Owner
from batch_celery.engine.repository import Repository, Reserver
from batch_celery.model.jobs import JobDefinition


@dataclass(frozen=True)
class WorkerContext:
    repository: Repository
    jobs: Mapping[str, JobDefinition]
    owner: Owner
    reason_to_leave: Callable[[], str | None] = lambda: None
    """Says why work should move elsewhere at its next commit boundary, if it should."""
    is_shutdown: Callable[[BaseException], bool] = lambda error: isinstance(error, KeyboardInterrupt)
    """Whether an exception means that the process is being ended, rather than that the step has failed."""
    time_limit_errors: tuple[type[BaseException], ...] = ()
    reserver: Reserver | None = None
    """Set if this process may run a step itself, straight after the unit that leads to it."""
    app_time_limits: tuple[float | None, float | None] = (None, None)
    """The hard and the soft limit that a task has where its step sets none."""
    chunk_limit: Callable[[], AbstractContextManager[object]] = nullcontext
    """Applies the app's time limit to one piece of a step whose task has none."""
