"""What a running unit knows of the process around it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from batch_celery.engine.claims import Owner
from batch_celery.engine.repository import Repository, Reserver
from batch_celery.model.jobs import JobDefinition
from batch_celery.runtime.transaction.step_transaction import ParticipantFactory


@dataclass(frozen=True)
class WorkerContext:
    repository: Repository
    jobs: Mapping[str, JobDefinition]
    owner: Owner
    participants: Sequence[ParticipantFactory] = ()
    """What joins each step's transaction, besides `ctx.session`."""
    reason_to_leave: Callable[[], str | None] = lambda: None
    """Why the claim should be handed over after its next commit, or None if it may go on."""
    is_shutdown: Callable[[BaseException], bool] = lambda error: isinstance(error, KeyboardInterrupt)
    """Whether an exception means that the process is being ended, rather than that the step has failed."""
    time_limit_errors: tuple[type[BaseException], ...] = ()
    reserver: Reserver | None = None
    """Set if this process may run a step itself, straight after the unit that leads to it."""
    app_time_limits: tuple[float | None, float | None] = (None, None)
    """The hard and the soft time limit of a task whose step sets none."""
    chunk_limit: Callable[[], AbstractContextManager[object]] = nullcontext
    """Applies the app's time limit to one chunk, for a step whose task has no limit as a whole."""
