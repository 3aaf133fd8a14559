"""A step's execution, as steps, users and operators read it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from batch_celery.model.results import Counts, Failure
from batch_celery.model.status import Status


@dataclass(frozen=True)
class Attempt:
    """A claim that ended before its step did."""

    attempt: int
    node_name: str | None
    task_id: str | None
    outcome: str
    """yielded or lost."""
    reason: str
    started_at: datetime
    ended_at: datetime


@dataclass(frozen=True)
class StepExecution(ABC):
    """One execution of a step or of a partition, as it stood when it was read."""

    id: int
    execution_id: int
    name: str
    partition: str | None
    kind: str
    status: Status
    exit_code: str
    error: Failure | None
    attempt: int
    node_name: str | None
    pid: int | None
    task_id: str | None
    child_id: int | None
    """The execution of a JobStep's child."""
    started_at: datetime | None
    claimed_at: datetime | None
    """When the latest claim began."""
    ended_at: datetime | None

    @property
    @abstractmethod
    def counts(self) -> Counts:
        """What this execution has committed, over all of the partitions that it ran."""

    @property
    @abstractmethod
    def totals(self) -> Counts:
        """`counts`, plus those of the executions whose work this one continued."""

    @property
    @abstractmethod
    def state(self) -> Mapping[str, Any]:
        """`ctx.state` as of the last commit."""

    @property
    @abstractmethod
    def values(self) -> Mapping[str, Any]:
        """What the partitioner gave this partition."""

    @property
    @abstractmethod
    def partitions(self) -> list[StepExecution]:
        """Each partition's latest execution, including the partitions that completed before a restart."""

    @property
    @abstractmethod
    def partition_statuses(self) -> dict[Status, int]:
        """How many partitions of the plan have each status. Cheap even for a large plan."""

    @property
    @abstractmethod
    def progress(self) -> float | None:
        """The share that is done, from 0 to 1, where that is known."""

    @property
    @abstractmethod
    def time_left(self) -> timedelta | None:
        """An estimate, with the rest of a current wait. None if it is unknown, or the step is queued or has ended."""

    @property
    @abstractmethod
    def attempts(self) -> list[Attempt]:
        """The earlier claims of this execution."""
