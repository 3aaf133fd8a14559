"""The flow language: sequences, transitions, splits and nesting."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from batch_celery.errors import DefinitionError
from batch_celery.model.context import StepContext
from batch_celery.model.limits import check_name
from batch_celery.model.steps import Step

if TYPE_CHECKING:
    from batch_celery.model.jobs import JobDefinition

FlowElement: TypeAlias = "Step | Flow | Split"
"""An element of a flow."""


@dataclass(frozen=True)
class Ending:
    """A transition's target that finishes the flow it is in. Make one with `end`, `fail` or `stop`."""

    then: Literal["end", "fail", "stop"]
    exit_code: str | None
    element: FlowElement | None = None

    def __post_init__(self) -> None:
        if self.exit_code is not None:
            check_name(self.exit_code, f"The exit_code of {self.then}()")
        if self.element is not None or self.then == "stop":
            _check_elements(f"{self.then}()", self.element)


def end(exit_code: str | None = None) -> Ending:
    """Finish the flow as COMPLETED."""
    return Ending("end", exit_code)


def fail(exit_code: str | None = None, *, after: FlowElement | None = None) -> Ending:
    """Finish the flow as FAILED, first running `after`. A failed step stays restartable."""
    return Ending("fail", exit_code, after)


def stop(exit_code: str | None = None, *, restart_at: FlowElement) -> Ending:
    """Finish the flow as STOPPED. A restart goes on at `restart_at`."""
    return Ending("stop", exit_code, restart_at)


class Flow:
    """Elements that run one after another. `chain` and `on` return a new flow and leave this one as it is."""

    def __init__(self, *elements: FlowElement, name: str | None = None) -> None:
        _check_elements("Flow", *elements)
        self.name = name and check_name(name, "The name of a Flow")
        self.chains: tuple[tuple[FlowElement, ...], ...] = (elements,)
        self.tables: tuple[tuple[FlowElement, Mapping[str, FlowElement | Ending]], ...] = ()

    def chain(self, *elements: FlowElement) -> Flow:
        """Add a further sequence, which a transition or another sequence leads into."""
        _check_elements("chain", *elements)
        flow = copy.copy(self)
        flow.chains = (*self.chains, elements)
        return flow

    def on(self, element: FlowElement, transitions: Mapping[str, FlowElement | Ending]) -> Flow:
        """Route by the exit code of `element`. In a pattern, `*` is any run of characters and `?` is one."""
        _check_elements("on", element)
        if not isinstance(transitions, Mapping) or not transitions:
            raise DefinitionError(
                f"The transitions of {element!r} must be {{pattern: target}}, but are {transitions!r}."
            )
        for pattern, target in transitions.items():
            check_name(pattern, f"A pattern on {element!r}")
            if not isinstance(target, Ending):
                _check_elements(f"The transition {pattern!r} of {element!r}", target)
        flow = copy.copy(self)
        flow.tables = (*self.tables, (element, dict(transitions)))
        return flow

    def __repr__(self) -> str:
        return f"Flow({self.name or self.chains[0][0]!r})"


class Split:
    """Branches that run in parallel. Each runs until it finishes, and the split takes the worst of their results."""

    def __init__(self, *flows: FlowElement, name: str | None = None) -> None:
        _check_elements("Split", *flows)
        self.name = name and check_name(name, "The name of a Split")
        self.flows = tuple(map(as_flow, flows))

    def __repr__(self) -> str:
        return f"Split({self.name or self.flows[0].chains[0][0]!r})"


@dataclass(frozen=True, repr=False)
class FlowStep(Step):
    """A flow that runs as one step, with a status, an exit code and restart rules of its own."""

    kind = "flow"

    name: str
    flow: FlowElement

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_elements(f"FlowStep {self.name!r}", self.flow)


@dataclass(frozen=True, repr=False)
class JobStep(Step):
    """A child job that runs as one step. `params(ctx)` gives its parameters, which are otherwise the parent's."""

    kind = "job"

    name: str
    job: JobDefinition
    params: Callable[[StepContext], object] | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(type(self.job), "graph"):
            raise DefinitionError(f"JobStep {self.name!r} takes what batch.job() returns, but got {self.job!r}.")
        if callable(self.params):
            self._check_function("params", self.params, "ctx")


def as_flow(element: FlowElement) -> Flow:
    return element if isinstance(element, Flow) else Flow(element)


def _check_elements(owner: str, *elements: object) -> None:
    if not elements:
        raise DefinitionError(f"{owner} needs at least one step.")
    for element in elements:
        if isinstance(element, Step | Flow | Split):
            continue
        if any(element is ending for ending in (end, fail, stop)):
            hint = "Call it, with parentheses."
        elif isinstance(element, Ending):
            hint = "end(), fail() and stop() belong in .on(element, {pattern: ...})."
        elif hasattr(element, "graph"):
            hint = "Wrap a job in JobStep(name, job)."
        elif hasattr(element, "apply_async"):
            hint = "Wrap a Celery task in task_step(task)."
        else:
            hint = "Make a function into a step with @tasklet."
        raise DefinitionError(f"{owner} takes a step, a Flow or a Split, but got {element!r}. {hint}")
