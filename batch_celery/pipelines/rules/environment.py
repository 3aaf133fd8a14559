"""All that the rules may ask about the world outside their run: the time, the user's code and other runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from batch_celery.errors import BatchError
from batch_celery.model.graph import Graph
from batch_celery.pipelines.definition.plan import DependencySpec
from batch_celery.pipelines.rules.records import MemberRecord
from batch_celery.pipelines.rules.run_state import RunState


class MemberError(BatchError):
    """The user's code raised, or is missing. It puts one member in ERROR, and the rest of the pipeline goes on."""


class Candidate(NamedTuple):
    """A run outside the pipeline."""

    member: MemberRecord
    description: str
    instance_ids: list[int]
    """What a purge must leave alone while the dependency is bound to it."""
    pipeline_id: int | None = None
    """Of the pipeline that it is, or is a member of."""
    pipeline_name: str | None = None
    member_id: int | None = None
    unsure: bool = False
    """Its parameters are not known yet, so it may turn out to be the one."""


class UserCode(Protocol):
    """The pipeline's conditions, parameter functions and validators. A failure among them raises MemberError."""

    def params(self, key: str, inherited: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters of a member that inherits these."""

    def time_dependent(self, member: MemberRecord, inherited: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a member's parameters that the code would now compute differently, such as today's date."""

    def typed(self, member: MemberRecord, *, computed: bool = False) -> dict[str, Any]:
        """A member's parameters as its job converts them.

        With `computed`, a job that has yet to be launched also has the defaults that it would compute now.
        """

    def identifying(self, member: MemberRecord) -> tuple[dict[str, Any], dict[str, Any]]:
        """A member's identifying parameters: those that its job takes, and those that it only inherits."""

    def ask(self, key: tuple[str, ...], subject: MemberRecord, exit_state: str | None, dependent: MemberRecord) -> bool:
        """Call the condition that has this key about `subject`."""


class Environment(Protocol):
    pipeline_id: int

    verifying: bool
    """This evaluation looks for changes that earlier ones missed, because those had not been committed yet."""

    @property
    def user_code(self) -> UserCode: ...

    @property
    def now(self) -> datetime: ...

    def warnings(self, execution_id: int, status: str) -> set[str]: ...

    def submitted(self, instance_id: int) -> dict[str, int]:
        """How many submissions each claim of a job's steps has committed to a database of its own."""

    def graph_of(self, name: str) -> Graph | None:
        """The definition of a job, which may be another app's."""

    def candidates(
        self, dependency: DependencySpec, since: datetime | None, same: Mapping[str, Any]
    ) -> Iterable[Candidate]:
        """The runs with the values in `same`, the latest launched first. Some may have become final before `since`."""

    def states(self, dependency: DependencySpec, candidate: Candidate) -> set[str]:
        """The exit states that are declared for what an external dependency requires."""

    def other(self, pipeline_id: int) -> RunState:
        """Another pipeline's run, to be read only."""

    def member_of(self, pipeline_id: int, path: str) -> MemberRecord | None:
        """One member of another pipeline's run, without loading the rest."""

    @property
    def step_pipelines(self) -> Mapping[int, list[int]]:
        """The waiting pipelines that a JobStep launched, by the id of their root execution."""

    def keep(self, candidate: Candidate) -> None:
        """Protect the run that a dependency is bound to from a purge."""

    def alert(self, pipeline_id: int, names: Iterable[str]) -> None:
        """Have another pipeline search again for its external dependencies on these names."""
