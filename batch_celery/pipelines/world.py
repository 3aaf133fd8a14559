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
    from batch_celery.model.graph import Graph
    from batch_celery.pipelines.calls import Calls
    from batch_celery.pipelines.verdicts import Judge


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
    pipeline_id: int | None = None
    """Of the pipeline that it is, or is a member of."""
    pipeline_name: str | None = None
    member_id: int | None = None
    unsure: bool = False
    """Its parameters are not known yet, so it may turn out to be the one."""


class World(Protocol):
    pipeline_id: int
    calls: Calls
    verifying: bool
    """This turn looks for what earlier ones could not see, because other transactions had yet to commit it."""

    @property
    def now(self) -> datetime: ...

    def warnings(self, execution_id: int, status: str) -> set[str]: ...

    def submitted(self, instance_id: int) -> dict[str, int]:
        """How many submissions each claim of a job's steps has committed to a database of its own."""

    def graph_of(self, name: str) -> Graph | None:
        """The definition of a job, which may be another app's."""

    def candidates(self, need: NeedSpec, since: datetime | None, same: Mapping[str, Any]) -> Iterable[Candidate]:
        """The runs with the values in `same`, the latest launched first. Some may have become final before `since`."""

    def states(self, need: NeedSpec, candidate: Candidate) -> set[str]:
        """The exit states that are declared for what an external dependency requires."""

    def other(self, pipeline_id: int) -> Judge:
        """Another pipeline's run, to be read only."""

    def member_of(self, pipeline_id: int, path: str) -> Node | None:
        """One member of another pipeline's run, without loading the rest."""

    @property
    def step_pipelines(self) -> Mapping[int, list[int]]:
        """The waiting pipelines that a JobStep launched, by the id of their root execution."""

    def keep(self, candidate: Candidate) -> None: ...

    def alert(self, pipeline_id: int, names: Iterable[str]) -> None:
        """Have another pipeline search again for its external dependencies on these names."""
