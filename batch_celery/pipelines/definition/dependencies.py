"""What a member waits for, as users write it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeAlias, get_args

from batch_celery.errors import DefinitionError
from batch_celery.model.limits import check_name
from batch_celery.model.params import Params
from batch_celery.model.settings import Duration, seconds
from batch_celery.pipelines.definition.plan import Search, Select, Unresolved, Wait
from batch_celery.pipelines.definition.profiles import Profile
from batch_celery.pipelines.definition.upstream import Upstream

Condition: TypeAlias = "Callable[[Upstream, Params], object]"
"""Gets the run that it is asked about, and the parameters of the dependent member."""


_LONGEST_SPAN = timedelta(days=365_250)


class Named(Protocol):
    @property
    def name(self) -> str | None: ...


@dataclass(frozen=True, eq=False)
class After:
    """A dependency on a job, pipeline, member or milestone, given as itself or by its name."""

    required: Named | str
    _: KW_ONLY
    states: str | Collection[str] | Mapping[str, Condition | None] = ()
    """The exit states that will do, each with an optional condition. Giving any implies `select="final"`."""
    select: Select | None = None
    when: Condition | None = None
    """Asked once the required member is final. If it says no, the dependency has failed."""
    wait: Wait = "all_final"
    name: str | None = None
    """What `ignore` calls this dependency. The default is the name of what it requires."""
    search: Search = "internal"
    unresolved: Unresolved | None = "error"
    same: str | Sequence[str] | None = None
    """Parameters that an external run must share with the dependent.

    With no `within` or `where` either, the default is the identifying parameters that both declare. `()` takes any run.
    """
    within: Duration | None = None
    """How long ago an external run may have become final."""
    where: Condition | None = None
    """Picks among external runs."""
    profile: Profile | None = None
    """Gives an exit state to an external job that was launched on its own."""

    def __post_init__(self) -> None:
        owner = f"The dependency on {self.target!r}"
        choices = {"select": (None, *get_args(Select)), "wait": get_args(Wait), "search": get_args(Search)}
        for option, allowed in (choices | {"unresolved": (None, *get_args(Unresolved))}).items():
            if (value := getattr(self, option)) not in allowed:
                raise DefinitionError(f"{owner} has {option}={value!r}. Use one of {allowed}.")
        if self.states and self.select not in (None, "final"):
            raise DefinitionError(f"{owner} has both states= and select={self.select!r}. Keep one.")
        if self.search == "internal" and (self.same or self.within is not None or self.where or self.profile):
            raise DefinitionError(f"{owner} has options that only apply outside the pipeline. Use External.")
        if not isinstance(self.profile, Profile | None):
            raise DefinitionError(f"{owner} has profile={self.profile!r:.80}. Use a Profile.")
        for function in (self.when, self.where, *self.conditions.values()):
            check_function(function, f"A condition of the dependency on {self.target!r}")
        if self.within is not None:
            check_span(self.within, f"within= of the dependency on {self.target!r}")

    @property
    def target(self) -> str:
        name = getattr(self.required, "name", self.required)
        return check_name(name, "A dependency takes a job, a pipeline, a member or a name, which")

    @property
    def conditions(self) -> dict[str, Condition | None]:
        return dict(self.states) if isinstance(self.states, Mapping) else dict.fromkeys(names(self.states))


@dataclass(frozen=True, eq=False)
class External(After):
    """A dependency on the latest run outside this pipeline. If there is none yet, it waits for one."""

    _: KW_ONLY
    search: Search = "external"
    unresolved: Unresolved | None = None
    """None means "defer". But if each run waits for the one before it, the very first run goes ahead."""


Requirement: TypeAlias = "After | Named | str"


class AnyOf:
    """Dependencies of which one is enough. A list means all of them."""

    def __init__(self, *dependencies: Requirement) -> None:
        if not dependencies:
            raise DefinitionError("AnyOf needs at least one dependency.")
        self.dependencies = dependencies


Requirements: TypeAlias = "Requirement | Sequence[Requirement] | AnyOf"


def as_dependencies(after: Requirements) -> list[After]:
    given = after.dependencies if isinstance(after, AnyOf) else as_list(after)
    if any(isinstance(each, AnyOf | list | tuple) for each in given):
        raise DefinitionError("A member has either all of a list or AnyOf. To mix the two, put one in a Milestone.")
    return [each if isinstance(each, After) else After(each) for each in given]


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def names(value: Named | str | Collection[Named | str]) -> list[str]:
    """Sorted, because the list becomes part of the stored definition, which must be the same in every process."""
    given = value if isinstance(value, Collection) and not isinstance(value, str) else [value]
    found = (each if isinstance(each, str) else getattr(each, "name", each) for each in given)
    return sorted(str(check_name(each, "The name of a dependency, state or parameter")) for each in found)


def check_span(value: Duration, what: str, *, zero: bool = False) -> None:
    """A span is added to the present time or taken from it. The result must be a date that can be stored."""
    if seconds(value, what, zero=zero) > _LONGEST_SPAN.total_seconds():
        raise DefinitionError(f"{what} is {value!r}, which is over a thousand years. A number means seconds.")


def check_function(function: object, what: str) -> None:
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if function is not None and (not callable(function) or any(test(function) for test in lazy)):
        raise DefinitionError(f"{what} must be an ordinary function of (upstream, params), but is {function!r:.80}.")
