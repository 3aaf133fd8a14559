"""Exit state profiles: what the ways in which a member can end mean, and how they rank."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from batch_celery.errors import DefinitionError
from batch_celery.model.limits import check_name
from batch_celery.model.patterns import matches
from batch_celery.model.status import NOOP, Status, combine
from batch_celery.pipelines.definition.plan import Kind, ProfileSpec, StateSpec

SKIPPED = "SKIPPED"
_RESTARTABLE = (Status.FAILED.value, Status.STOPPED.value)


@dataclass(frozen=True)
class State:
    """An exit state. A job takes it by ending with the state's name, or with an exit code that matches `codes`.

    A final state settles dependencies, a restartable one waits for a rerun, and a pending one for `set_state`.
    """

    name: str
    kind: Kind = "final"
    codes: Sequence[str] = ()
    unreachable: bool = False
    """A member that is skipped takes this state."""
    batch_default: bool = False
    """A pipeline or milestone takes this state if no child gives it one."""
    dependency_default: bool = False
    """`select="default"` accepts this state."""

    def __post_init__(self) -> None:
        check_name(self.name, "The name of an exit state")
        is_several = isinstance(self.codes, Iterable) and not isinstance(self.codes, str | bytes)
        codes = list(self.codes) if is_several else [self.codes]
        object.__setattr__(self, "codes", [check_name(each, f"A pattern in codes= of {self.name!r}") for each in codes])
        if self.kind not in get_args(Kind):
            raise DefinitionError(f"The kind of state {self.name!r} is {self.kind!r}. Use one of {get_args(Kind)}.")
        if self.kind != "final" and (self.unreachable or self.batch_default or self.dependency_default):
            raise DefinitionError(f"State {self.name!r} is {self.kind}, but only a final state can have a flag.")


class Profile:
    """Exit states, the highest rank first. A plain name stands for a final state."""

    def __init__(self, *states: State | str) -> None:
        given = [state if isinstance(state, State) else State(state) for state in states]
        self.states = {state.name: state for state in given}
        names = [state.name for state in given]
        if len(self.states) < len(given):
            raise DefinitionError(f"The profile {names} has a state twice. Keep one.")
        if not (reachable := [state.name for state in given if state.kind == "final" and not state.unreachable]):
            raise DefinitionError(f"The profile {names} needs a final state that is not the unreachable one.")
        for flag in ("unreachable", "batch_default"):
            if sum(getattr(state, flag) for state in given) > 1:
                raise DefinitionError(f"In the profile {names}, more than one state has {flag}=True. Keep one.")
        self.unreachable = next((state.name for state in given if state.unreachable), None)
        self.batch_default = next((state.name for state in given if state.batch_default), reachable[-1])
        self.dependency_defaults = [state.name for state in given if state.dependency_default] or reachable[-1:]

    @property
    def clean(self) -> str:
        """The state of a success with no warning. If there is none, the last reachable final state stands in."""
        plain = self.state_of(Status.COMPLETED, Status.COMPLETED)
        if plain and self.kind(plain) == "final":
            return plain
        return [state.name for state in self.states.values() if state.kind == "final" and not state.unreachable][-1]

    def kind(self, name: str) -> Kind | None:
        """None if the profile has no such state."""
        return self.states[name].kind if name in self.states else None

    def knows(self, name: str) -> bool:
        """Whether a name that a user wrote is acceptable as a state."""
        return name in self.states

    def highest(self, names: Collection[str]) -> str | None:
        return next((name for name in self.states if name in names), None)

    def state_of(self, status: str, exit_code: str) -> str | None:
        """The state of a job that has ended, if the profile has one for it."""
        # A restart that finds nothing left to do has simply completed.
        codes = [exit_code] if status == Status.COMPLETED and exit_code != NOOP else [exit_code, status]
        for code in codes:
            mapped = (name for name, state in self.states.items() if any(matches(each, code) for each in state.codes))
            if found := code if code in self.states else next(mapped, None):
                return found
        restartable = (name for name, state in self.states.items() if state.kind == "restartable")
        return None if status == Status.COMPLETED else next(restartable, None)

    def warning_states(self, warnings: Iterable[str]) -> list[str]:
        """A warning that the profile has no state for is a state of its own."""
        # A job that has completed has neither failed nor been skipped, whatever a step returned.
        codes = sorted(set(warnings) - {*_RESTARTABLE, self.unreachable})
        return [self.state_of(Status.COMPLETED, code) or code for code in codes]

    def including(self, warnings: Iterable[str]) -> "Profile":
        """This profile with the warnings that it lacks, as final states that rank just above a plain success."""
        if not (lacking := sorted(set(warnings) - self.states.keys(), reverse=True)):
            return self
        states, place = list(self.states.values()), list(self.states).index(self.clean)
        return Profile(*states[:place], *lacking, *states[place:])

    def describe(self) -> ProfileSpec:
        return [
            StateSpec(
                name=state.name,
                kind=state.kind,
                codes=list(state.codes),
                unreachable=state.unreachable,
                batch_default=state.batch_default,
                dependency_default=state.dependency_default,
            )
            for state in self.states.values()
        ]


class _OpenProfile(Profile):
    """The profile of a member that was given none. Every exit code of a completed job is a final state.

    Several such states rank as the exit codes of a split's branches do.
    """

    def __init__(self) -> None:
        restartable = (State(name, "restartable") for name in _RESTARTABLE)
        super().__init__(*restartable, Status.COMPLETED.value, State(SKIPPED, unreachable=True))

    def kind(self, name: str) -> Kind:
        return super().kind(name) or "final"

    def knows(self, name: str) -> bool:
        # Any exit code can be a state. But a near miss such as "completed" or "SKIPED" is refused, because it would
        # become a final state that nobody meant.
        return name in self.states or not difflib.get_close_matches(name.upper(), self.states, cutoff=0.85)

    def highest(self, names: Collection[str]) -> str | None:
        reached = [name for name in names if name != SKIPPED]
        return combine(*reached) if reached and set(reached).isdisjoint(_RESTARTABLE) else super().highest(names)

    def state_of(self, status: str, exit_code: str) -> str:
        return exit_code if status == Status.COMPLETED and exit_code != NOOP else status

    def including(self, warnings: Iterable[str]) -> Profile:
        return self

    def describe(self) -> None:
        return None


DEFAULT_PROFILE = _OpenProfile()


def load_profile(spec: ProfileSpec) -> Profile:
    return DEFAULT_PROFILE if spec is None else Profile(*map(_load_state, spec))


def _load_state(spec: StateSpec) -> State:
    return State(
        spec["name"],
        spec["kind"],
        spec["codes"],
        unreachable=spec["unreachable"],
        batch_default=spec["batch_default"],
        dependency_default=spec["dependency_default"],
    )
