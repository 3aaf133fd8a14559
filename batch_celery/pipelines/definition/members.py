"""The members of a pipeline and their triggers, as users write them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias, get_args

from batch_celery.errors import DefinitionError
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.limits import check_name
from batch_celery.model.params import Params
from batch_celery.model.settings import Duration
from batch_celery.pipelines.definition.dependencies import Condition, Named, Requirements, check_function, check_span
from batch_celery.pipelines.definition.plan import Moment
from batch_celery.pipelines.definition.profiles import Profile

Child: TypeAlias = "JobDefinition | Member | Milestone"

MAX_FIRINGS = 100


@dataclass(frozen=True, eq=False)
class Member:
    """A job or a nested pipeline, with the options for its place in a pipeline.

    With no options, list the job itself.
    """

    job: JobDefinition
    _: KW_ONLY
    after: Requirements = ()
    name: str | None = None
    """The default is the job's."""
    params: Mapping[str, Any] | Callable[[Params], Mapping[str, Any]] = field(default_factory=dict)
    """Added to the parameters that it inherits. A function is given those."""
    children: Sequence[Child] = ()
    """Members that start beside it. It is not final before they are."""
    submits: Sequence[Child] = ()
    """The children that its steps may add with `submit`."""
    triggers: Sequence[Rerun | Submit] = ()
    ignore: Named | str | Collection[Named | str] = ()
    """The names of inherited dependencies that do not hold it or its descendants back."""
    profile: Profile | None = None
    """The default is its parent's."""
    translate: Mapping[str, str] = field(default_factory=dict)
    """Its exit states as its parent is to see them."""
    new: bool = False
    """Always run the job as a new instance, whatever its parameters."""
    shared: bool = False
    """Other runs of this pipeline may give the job the same parameters, and it is to run once for them all."""

    def __post_init__(self) -> None:
        if not isinstance(self.job, JobDefinition):
            raise DefinitionError(f"A member is a job or a pipeline, but got {self.job!r:.80}. Use batch.job() first.")
        object.__setattr__(self, "name", _check_member_name(self.name or self.job.name))
        if self.new and self.shared:
            raise DefinitionError(f"Member {self.name!r} has both new=True and shared=True. Keep one.")
        if not callable(self.params) and not isinstance(self.params, Mapping):
            raise DefinitionError(f"The params of member {self.name!r} must be a dict or a function that returns one.")


@dataclass(frozen=True, eq=False)
class Milestone:
    """A member with no work of its own. It is final as soon as its dependencies are met."""

    name: str
    _: KW_ONLY
    after: Requirements = ()
    triggers: Sequence[Submit] = ()
    ignore: Named | str | Collection[Named | str] = ()
    profile: Profile | None = None
    translate: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_member_name(self.name)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rerun:
    """A trigger that runs a job again when it ends in a restartable state, up to `limit` times."""

    limit: int
    on: str | Collection[str] = ()
    """The default is every restartable state but STOPPED, which somebody asked for."""
    when: Condition | None = None
    delay: Duration = 0
    then: str | None = None
    """The exit state that the job takes if it ends that way once more."""

    def __post_init__(self) -> None:
        _check_trigger(self)
        check_span(self.delay, "The delay of a Rerun", zero=True)
        if self.then is not None:
            check_name(self.then, "then= of a Rerun")


@dataclass(frozen=True, eq=False)
class Submit:
    """A trigger that adds a child or, `at="final"`, a sibling."""

    child: Child
    _: KW_ONLY
    on: str | Collection[str] = ()
    """The default is every final state but the unreachable one."""
    when: Condition | None = None
    at: Moment = "ended"
    limit: int = 1

    def __post_init__(self) -> None:
        _check_trigger(self)
        if self.at not in get_args(Moment):
            raise DefinitionError(f"A Submit has at={self.at!r}. Use one of {get_args(Moment)}.")


def _check_trigger(trigger: Rerun | Submit) -> None:
    kind = type(trigger).__name__
    check_function(trigger.when, f"The condition of a {kind}")
    if type(trigger.limit) is not int or not 1 <= trigger.limit <= MAX_FIRINGS:
        raise DefinitionError(f"The limit of a {kind} must be from 1 to {MAX_FIRINGS}, but is {trigger.limit!r}.")


def _check_member_name(name: object) -> str:
    checked = check_name(name, "The name of a member")
    if "/" in checked or "[" in checked:
        raise DefinitionError(f"The member name {name!r} has a / or a [, which paths use. Give it another name=.")
    return checked
