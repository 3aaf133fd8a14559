"""`ctx`: what user code sees of the running step. The runtime implements it."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from batch_celery.model.last_run import LastRun
from batch_celery.model.nodes import Node
from batch_celery.model.params import Params
from batch_celery.model.step_executions import StepExecution

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

    from batch_celery.model.rates import Rate


class StepContext(ABC):
    job_name: str
    step_name: str
    partition_name: str | None
    partition: Params
    """What the partitioner gave this partition. It is empty in any other unit."""
    execution_id: int
    attempt: int
    """How often this step execution has been claimed, from 1."""
    fence: int
    """A number that is higher for every later owner of this `step_key`."""

    @property
    @abstractmethod
    def params(self) -> Params:
        """The job's parameters. Each step has its own copy, so a change to a list among them reaches no other."""

    @property
    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The step's own values. They are saved with each commit, and a restart or takeover starts from them."""

    @property
    @abstractmethod
    def job_state(self) -> MutableMapping[str, Any]:
        """Values shared by the job's steps. This step's changes merge when it completes; a partition only reads."""

    @property
    @abstractmethod
    def last_run(self) -> LastRun | None:
        """The job's latest completed instance before this one. All steps, partitions and restarts get the same."""

    @property
    @abstractmethod
    def steps(self) -> Mapping[str, StepExecution]:
        """The latest execution of each step that has run in this instance, by name."""

    @property
    @abstractmethod
    def previous(self) -> StepExecution | None:
        """The step that led here. None at the start of the job and right after a split."""

    @property
    @abstractmethod
    def nodes(self) -> list[Node]:
        """The live workers that can run this step."""

    @property
    @abstractmethod
    def connection(self) -> Connection:
        """A connection in the transaction that commits the step's checkpoint. Never commit it yourself."""

    @property
    @abstractmethod
    def session(self) -> Session:
        """An ORM session in that same transaction, flushed before each commit."""

    @abstractmethod
    def read_connection(self) -> AbstractContextManager[Connection]:
        """A connection for reading that, unlike `connection`, never opens a transaction or takes SQLite's lock."""

    @property
    @abstractmethod
    def step_key(self) -> str:
        """Names this step or partition of this instance. Retries, takeovers and restarts leave it the same."""

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """Names the items or the call at hand, and is the same if that is repeated. Give it to services outside SQL."""

    @property
    @abstractmethod
    def stopping(self) -> bool:
        """Whether to return at the next safe point, because the job is stopping or the worker is leaving.

        Once this has been True, returning None or ending the input means "not finished": the step goes on later.
        """

    @abstractmethod
    def partition_writer_checkpoints(self, containing: str) -> list[Any]:
        """What the writers of this step's other partitions have committed, where that contains the given text."""

    @abstractmethod
    def wait_for(self, rate: Rate) -> None:
        """Sleep until the rate allows one more call. Make that call at once. A stop may end a long wait, by raising."""

    @abstractmethod
    def check_owner(self) -> None:
        """Raise `Superseded` if the step has been given to another owner."""

    @property
    @abstractmethod
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger that names the job, step and partition."""
