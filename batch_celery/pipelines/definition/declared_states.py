"""The exit states that definitions declare. A dependency on any other state could never be met."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from batch_celery.model.graph import Graph, is_warning
from batch_celery.model.status import Status, combine
from batch_celery.model.text import suggest
from batch_celery.pipelines.definition.plan import ROOT, DependencySpec, Plan, children_of, plan_of
from batch_celery.pipelines.definition.profiles import DEFAULT_PROFILE, Profile, load_profile


class States(NamedTuple):
    """`warnings` are those of `names` that a parent takes on even if its profile lacks them."""

    names: set[str]
    warnings: set[str]


class DeclaredStates:
    """Lists the exit states that a member or a job can have. `graph_of` finds a job's definition by its name."""

    def __init__(self, graph_of: Callable[[str], Graph | None]) -> None:
        self.graph_of = graph_of

    def of_member(self, plan: Plan, key: str, *, alone: bool = False) -> States:
        """With `alone`, only its own states, and not those that it may take from its children."""
        spec, profile = plan[key], load_profile(plan[key]["profile"])
        found = self._of_job(self.graph_of(spec["definition"]) if spec["kind"] == "job" else None, profile)
        if profile is DEFAULT_PROFILE:
            found.names.update(each["then"] for each in spec["triggers"] if each["then"])
        for child in () if alone else children_of(plan, key):
            below, translate = self.of_member(plan, child), plan[child]["translate"]
            found.warnings.update(below.warnings - translate.keys())
            found.names.update(found.warnings)
            if profile is DEFAULT_PROFILE:
                found.names.update(translate.get(name, name) for name in below.names)
        return found

    def of_job(self, name: str, profile: Profile) -> set[str]:
        """The states of a job or a pipeline that is launched on its own."""
        return self._of_job(self.graph_of(name), profile).names

    def outside(self, dependency: DependencySpec, plans: Iterable[Plan]) -> set[str]:
        """The states of what an external dependency requires, on its own or as a member in one of `plans`."""
        found = self.of_job(dependency["target"], load_profile(dependency["profile"]))
        for plan in plans:
            for key in (key for key, spec in plan.items() if spec["definition"] == dependency["target"]):
                found |= self.of_member(plan, key).names
        return found

    def _of_job(self, graph: Graph | None, profile: Profile) -> States:
        endings, codes = (set(), set()) if graph is None else self._codes(graph)
        warnings = {profile.state_of(Status.COMPLETED, code) or code for code in codes}
        return States({*profile.states, *warnings, *(endings if profile is DEFAULT_PROFILE else ())}, warnings)

    def _codes(self, graph: Graph) -> tuple[set[str], set[str]]:
        """The exit codes that a job can complete with, and its warnings."""
        if plan := plan_of(graph):
            return self.of_member(plan, ROOT).names, set()
        warnings = set()
        for name, spec in graph["steps"].items():
            codes = {combine(Status.COMPLETED, spec["skip_exit_code"])} if "skip_exit_code" in spec else set()
            if "flow" in spec:
                codes = set(_endings(graph, spec["flow"]))
            elif "job" in spec and (child := self.graph_of(spec["job"])) is not None:
                codes, inner = self._codes(child)
                warnings |= inner
            warnings |= {code for code in codes if is_warning(graph, name, code)}
        return set(_endings(graph, 0)), warnings


def undeclared(state: str, known: set[str]) -> str:
    """The end of an error message about an undeclared state. The caller's part ends by naming `state`."""
    return (
        f"but its profile has no such state, and its definition does not declare it.{suggest(state, known)} It can "
        f"end {', '.join(map(repr, sorted(known)))}. If a step returns {state!r}, list that in a Profile, and give "
        "it as profile="
    )


def _endings(graph: Graph, flow: int) -> Iterator[str]:
    for element in graph["flows"][flow]["nodes"].values():
        for transition in element.get("on", ()):
            if transition["then"] == "end" and "exit_code" in transition:
                yield combine(Status.COMPLETED, transition["exit_code"])
        for inner in element.get("flows", ()):
            yield from _endings(graph, inner)
