"""A process that runs units, as placements and operators see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum


class NodeStatus(StrEnum):
    ACTIVE = "ACTIVE"
    DRAINING = "DRAINING"
    DISCONNECTED = "DISCONNECTED"
    """It has lost its broker. Celery then starts no task, not even one that comes from the database."""
    STALLED = "STALLED"
    """Its heartbeat goes on, but its search for work is stuck or keeps failing."""
    UNREACHABLE = "UNREACHABLE"


@dataclass(frozen=True)
class Node:
    """One start of a worker, or one call of `job.run`."""

    id: str
    name: str
    pid: int
    is_worker: bool
    status: NodeStatus
    slots: int
    busy: int
    """The tasks that it is running."""
    load: int
    """Those tasks, and the partitions that are placed on it."""
    queues: Sequence[str]
    takes_default: bool
    """Whether it runs steps that name no queue."""
    jobs: Sequence[str]
    started_at: datetime
    heartbeat_at: datetime
    silent_for: float
    """Seconds since its last heartbeat."""
    session_closed: bool
    """A node keeps one connection open for as long as it lives. True if PostgreSQL no longer has that connection."""
    steps: Mapping[str, Sequence[str]] = field(repr=False, hash=False)
    """The keys of each job's steps."""

    def can_run(self, job_name: str, queue: str | None, *step_keys: str) -> bool:
        return self.status is NodeStatus.ACTIVE and self.is_suited(job_name, queue, *step_keys)

    def is_suited(self, job_name: str, queue: str | None, *step_keys: str) -> bool:
        """Whether it has the code and listens to the queue, whatever its status."""
        listens = self.takes_default if queue is None else queue in self.queues
        has_steps = all(key in self.steps.get(job_name, ()) for key in step_keys)
        return self.is_worker and listens and job_name in self.jobs and has_steps
