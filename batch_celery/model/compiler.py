"""Turns a flow into its graph, refusing one that cannot work."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NoReturn, cast

from batch_celery.errors import DefinitionError
from batch_celery.model.flows import Ending, Flow, FlowElement, FlowStep, JobStep, Split, as_flow
from batch_celery.model.for_each import ForEach
from batch_celery.model.graph import (
    AFTER_JOB,
    BEFORE_JOB,
    GraphElement,
    GraphFlow,
    StepSpec,
    Transition,
    in_parallel,
)
from batch_celery.model.limits import NO_TIME_LIMIT
from batch_celery.model.listeners import hooks
from batch_celery.model.partitions import Partitioned, is_transferable
from batch_celery.model.patterns import matches, specificity
from batch_celery.model.settings import DATABASE
from batch_celery.model.status import combine
from batch_celery.model.steps import Chunk, Decider, Step

_STORED_OPTIONS = (
    "start_limit",
    "allow_start_if_complete",
    "handler",
    "queue",
    "priority",
    "time_limit",
    "soft_time_limit",
)


class Compiler:
    def __init__(self, job_name: str, flow: FlowElement, listeners: Sequence[object]) -> None:
        self.job_name = job_name
        self.listeners = listeners
        self.flows: list[GraphFlow] = []
        self.specs: dict[str, StepSpec] = {}
        self.steps: dict[str, Step] = {}
        self._places: defaultdict[str, list[StepSpec]] = defaultdict(list)
        self.add_flow(as_flow(flow), StepSpec())
        for hook in (BEFORE_JOB, AFTER_JOB):
            if hook in self.steps:
                self.refuse(f"the name {hook!r} is kept for job listeners. Rename that step")
            if hooks(listeners, hook):
                self.specs[hook] = self._listener_spec()

    def refuse(self, problem: str) -> NoReturn:
        raise DefinitionError(f"Job {self.job_name!r}: {problem}.")

    def add_flow(self, flow: Flow, place: StepSpec) -> int:
        """Compile a flow that stands at `place`: inside certain branches, and perhaps inside `fail(after=)`."""
        index = len(self.flows)
        self.flows.append({"start": "", "nodes": {}})
        _FlowCompiler(self, index, place).compile(flow)
        return index

    def add_step(self, step: Step, place: StepSpec) -> None:
        if self.steps.setdefault(step.name, step) != step:
            self.refuse(f"two different steps are named {step.name!r}. Rename one, since history is kept by name")
        if place in (places := self._places[step.name]):
            return
        for other in places:
            if in_parallel(other, place) and not (other.get("handles_failure") and place.get("handles_failure")):
                self.refuse(f"step {step.name!r} is in two branches of one split. Give each branch a step of its own")
        places.append(place)
        if (known := self.specs.get(step.name)) is not None:
            if not place.get("handles_failure"):
                known.pop("handles_failure", None)
            if isinstance(step, FlowStep):
                # Only to check its inner steps at this place too. The first copy is the one that runs.
                del self.flows[self.add_flow(as_flow(step.flow), place) :]
            return
        options: dict[str, Any] = {option: value for option in _STORED_OPTIONS if (value := getattr(step, option))}
        spec = self.specs[step.name] = cast(StepSpec, {"kind": step.kind, **place, **options})
        if is_transferable(step, self.listeners):
            spec["transferable"] = True
        if step.database is not None:
            spec["external"] = True
        inner = step.step if isinstance(step, Partitioned) else step
        if isinstance(inner, Chunk) and inner.skip is not None and inner.skip.exit_code is not None:
            spec["skip_exit_code"] = inner.skip.exit_code
        if isinstance(inner, ForEach):
            spec["keeps_calls"] = True
        if isinstance(inner, Chunk) and inner.resume == "start":
            # A hand-over before the app's time limit would start the reader again, so the step might never finish.
            spec.setdefault("soft_time_limit", spec.setdefault("time_limit", NO_TIME_LIMIT))
        if isinstance(step, Partitioned | FlowStep | JobStep):
            spec["closes"] = bool(hooks([*step.listeners, *self.listeners], "after_step"))
        if isinstance(step, Partitioned):
            spec["closes"] |= step.aggregate is not None or step.merges
            if step.placement is not None:
                spec["handler"] = DATABASE
            if step.max_parallel is not None:
                spec["max_parallel"] = step.max_parallel
        elif isinstance(step, Decider | FlowStep | JobStep):
            # These units only ask a question or launch something in their own transaction, so they can run again.
            spec["transferable"] = True
        if isinstance(step, FlowStep):
            spec["flow"] = self.add_flow(as_flow(step.flow), place)
        elif isinstance(step, JobStep):
            spec["job"] = step.job.name

    def finished_specs(self) -> dict[str, StepSpec]:
        """The specs, with the options that steps take from the app's settings. Call it once the app is configured."""
        for name, step in self.steps.items():
            late = {option: value for option, value in step._late_options().items() if getattr(step, option) is None}
            self.specs[name].update(cast(StepSpec, late))
        return self.specs | {hook: self._listener_spec() for hook in (BEFORE_JOB, AFTER_JOB) if hook in self.specs}

    def _listener_spec(self) -> StepSpec:
        # The queue of the job's first step, since no worker may be listening to the default one.
        first = next(iter(self.specs.values()))
        spec = StepSpec(kind="listener", transferable=True)
        if "queue" in first:
            spec["queue"] = first["queue"]
        return spec


class _FlowCompiler:
    def __init__(self, job: Compiler, index: int, place: StepSpec) -> None:
        self.job, self.index, self.place = job, index, place
        self.elements = job.flows[index]["nodes"]
        self.nested: dict[Flow | Split, str] = {}

    def compile(self, flow: Flow) -> None:
        start = self.job.flows[self.index]["start"] = self.add(flow.chains[0][0])
        for chain in flow.chains:
            names = [self.add(element) for element in chain]
            if twice := next((name for name, count in Counter(names).items() if count > 1), None):
                self.job.refuse(
                    f"{twice!r} is twice in one sequence, which would loop for ever. "
                    "Write a loop with .on(), or give the second one a name of its own"
                )
            for name, successor in pairwise(names):
                if (other := self.elements[name].setdefault("next", successor)) != successor:
                    self.job.refuse(
                        f"{name!r} is followed by both {other!r} and {successor!r}. "
                        "Choose between them with .on(), or run both with Split"
                    )
        for element, table in flow.tables:
            self.add_table(self.add(element), table)
        for name, compiled in self.elements.items():
            self.check_element(name, compiled)
        self.check_reachable(start)

    def add(self, element: FlowElement) -> str:
        if isinstance(element, Step):
            if element.name in self.nested.values():
                self.job.refuse(f"a step and a flow are both named {element.name!r}. Rename one")
            self.job.add_step(element, self.place)
            self.elements.setdefault(element.name, {"kind": "decider" if isinstance(element, Decider) else "step"})
            return element.name
        if element not in self.nested:
            name = self.nested[element] = _label(element)
            if name in self.elements:
                self.job.refuse(
                    f"two different elements are named {name!r}. To refer to one Flow or Split twice, keep it in a "
                    "variable; otherwise give each a name="
                )
            compiled = self.elements[name] = GraphElement(kind="split" if isinstance(element, Split) else "flow")
            if isinstance(element, Split):
                compiled["flows"] = [
                    self.job.add_flow(branch, self.in_branch(name, number))
                    for number, branch in enumerate(element.flows)
                ]
            else:
                compiled["flows"] = [self.job.add_flow(element, self.place)]
        return self.nested[element]

    def in_branch(self, split: str, number: int) -> StepSpec:
        return {**self.place, "branches": [*self.place.get("branches", ()), [f"{self.index}/{split}", str(number)]]}

    def add_table(self, name: str, table: Mapping[str, FlowElement | Ending]) -> None:
        transitions = self.elements[name].setdefault("on", [])
        first_pattern: dict[int, str] = {}
        for pattern, target in table.items():
            if any(known["pattern"] == pattern for known in transitions):
                self.job.refuse(f"{name!r} has two transitions on {pattern!r}. Keep one")
            transitions.append(transition := self.transition(str(pattern), target))
            if transition["then"] == "stop" and first_pattern.setdefault(id(target), str(pattern)) != pattern:
                transition["same_as"] = first_pattern[id(target)]
        transitions.sort(key=lambda transition: specificity(transition["pattern"]))

    def transition(self, pattern: str, target: FlowElement | Ending) -> Transition:
        if not isinstance(target, Ending):
            return {"pattern": pattern, "then": "to", "node": self.add(target)}
        transition = Transition(pattern=pattern, then=target.then)
        if target.exit_code is not None:
            transition["exit_code"] = target.exit_code
        if target.element is not None and target.then == "stop":
            transition["node"] = self.add(target.element)
        elif target.element is not None:
            transition["after"] = self.job.add_flow(as_flow(target.element), {**self.place, "handles_failure": True})
        return transition

    def check_element(self, name: str, element: GraphElement) -> None:
        if "on" in element and "next" in element:
            self.job.refuse(
                f"{name!r} has both a successor, {element['next']!r}, and transitions. End the sequence at {name!r}, "
                f"make {element['next']!r} a target, and go on from there with .chain()"
            )
        if element["kind"] == "decider":
            if "on" not in element:
                self.job.refuse(f"decider {name!r} has no transitions. Add .on({name}, {{answer: target}})")
            return
        for code in ("FAILED", *self.own_failure_codes(name)):
            taken = next((each for each in element.get("on", ()) if matches(each["pattern"], code)), None)
            if taken is None or taken["pattern"] == code or taken["then"] == "fail":
                continue
            # A pattern such as "BAD*" is meant for the failure. One that matches COMPLETED too catches it by accident.
            by_accident = code == "FAILED" or matches(taken["pattern"], "COMPLETED")
            if by_accident and not (taken["then"] == "stop" and taken["node"] == name):
                self.job.refuse(
                    f"the pattern {taken['pattern']!r} on {name!r} also matches {code}, so a failure would be passed "
                    f'over and never run again. Add "{code}": fail() to keep it restartable, or "{code}": target if '
                    "you mean it"
                )

    def own_failure_codes(self, name: str) -> Iterator[str]:
        step = self.job.steps.get(name) if self.elements[name]["kind"] == "step" else None
        if isinstance(step, JobStep):
            yield from _failure_codes(step.job.flows, 0)
        elif isinstance(step, FlowStep):
            yield from _failure_codes(self.job.flows, self.job.specs[name]["flow"])

    def check_reachable(self, start: str) -> None:
        reached, pending = set(), [start]
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                element = self.elements[name]
                pending += (
                    [element["next"]]
                    if "next" in element
                    else [t["node"] for t in element.get("on", ()) if "node" in t]
                )
        if unreachable := [name for name in self.elements if name not in reached]:
            self.job.refuse(
                f"nothing leads to {unreachable[0]!r}. Make it the target of a transition, or put it in a sequence"
            )


def _failure_codes(flows: Sequence[GraphFlow], index: int) -> Iterator[str]:
    """The exit codes that a flow's `fail(exit_code)` endings give it."""
    for element in flows[index]["nodes"].values():
        for transition in element.get("on", ()):
            if transition["then"] == "fail" and "exit_code" in transition:
                yield combine("FAILED", transition["exit_code"])
        for inner in element.get("flows", ()):
            yield from _failure_codes(flows, inner)


def _label(element: FlowElement) -> str:
    if isinstance(element, Step) or element.name:
        return str(element.name)
    if isinstance(element, Flow):
        return f"flow({_label(element.chains[0][0])})"
    return f"split({', '.join(_label(branch.chains[0][0]) for branch in element.flows)})"
