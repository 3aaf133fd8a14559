"""All that the rules may ask about what lies outside the ledger: the time, the user's code and other runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from batch_celery.errors import BatchError
from batch_celery.model.caching import cached_property
from batch_celery.model.params import Params
from batch_celery.pipelines.ledger import Node
from batch_celery.pipelines.plan import NeedSpec

if TYPE_CHECKING:
    from batch_celery.api.execution import Execution


class Fault(BatchError):
    """The user's code raised, or is missing. It puts one member in ERROR, and the rest of the pipeline goes on."""


@dataclass(frozen=True)
class Upstream:
    """The run that a condition is asked about."""

    name: str
    params: Params
    exit_state: str | None
    _execution: Callable[[], Execution | None] = field(repr=False)

    @cached_property
    def execution(self) -> Execution | None:
        """None for a nested pipeline, a milestone, and a job that has not been launched."""
        return self._execution()

    @property
    def job_state(self) -> Mapping[str, Any]:
        return {} if self.execution is None else self.execution.job_state


class Candidate(NamedTuple):
    """A run outside the pipeline."""

    node: Node
    description: str
    instance_ids: list[int]
    """What a purge must leave alone while the dependency is bound to it."""


class World(Protocol):
    @property
    def now(self) -> datetime: ...

    def params(self, key: str, inherited: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters of a new member. Raises Fault."""

    def typed(self, node: Node) -> dict[str, Any]:
        """A member's parameters, with the types and defaults that its job gives them."""

    def ask(self, key: tuple[str, ...], subject: Node, exit_state: str | None, asker: Node) -> bool:
        """Call a condition. Raises Fault."""

    def candidates(self, need: NeedSpec, since: datetime | None, same: Iterable[Any]) -> Iterable[Candidate]:
        """The latest submitted first. Some may have become final before `since`, or lack the values in `same`."""

    def keep(self, candidate: Candidate) -> None: ...
