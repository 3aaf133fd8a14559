"""A job's flow as JSON, which is all that a process needs in order to advance it.

The keys of these dicts are stored. The keys "node" and "nodes" refer to a flow's *elements*: its steps, deciders, inner
flows and splits.
"""

from typing import Any, Literal, NotRequired, TypedDict

from batch_celery.model.patterns import matches
from batch_celery.model.status import NOOP, Status

PLAIN_EXIT_CODES = (Status.COMPLETED.value, NOOP)
"""The exit codes that are never warnings."""

BEFORE_JOB = "before_job"
AFTER_JOB = "after_job"


class Transition(TypedDict):
    pattern: str
    then: Literal["to", "end", "fail", "stop"]
    node: NotRequired[str]
    """The target of `to`, or where `stop` restarts."""
    after: NotRequired[int]
    """The flow that `fail` runs first."""
    exit_code: NotRequired[str]
    same_as: NotRequired[str]
    """An earlier pattern of this element that leads to the very same `stop`."""


class GraphElement(TypedDict):
    """One element of a flow."""

    kind: Literal["step", "decider", "flow", "split"]
    flows: NotRequired[list[int]]
    next: NotRequired[str]
    on: NotRequired[list[Transition]]
    """Most specific first."""


class GraphFlow(TypedDict):
    start: str
    nodes: dict[str, GraphElement]


class StepSpec(TypedDict, total=False):
    kind: str
    """tasklet, chunk, decider, partitioned, flow, job, listener, or the kind of an `ExtensionStep`."""
    flow: int
    job: str
    max_parallel: int
    closes: bool
    """User code runs once the step's partitions, flow or child job have ended."""
    branches: list[list[str]]
    """The [split, branch] pairs that the step is inside, outermost first."""
    handles_failure: bool
    skip_exit_code: str
    """The exit code that the step has if it skipped anything."""
    keeps_calls: bool
    """The step is a `ForEach`, and has rows in `batch_call` until it completes."""
    external: bool
    """The step has a `database=`."""
    transferable: bool
    start_limit: int
    allow_start_if_complete: bool
    handler: str
    queue: str
    priority: int
    time_limit: float
    soft_time_limit: float
    details: dict[str, Any]
    """What an extension stores about its own step. The engine does not look inside."""


class LimitSpec(TypedDict):
    size: int
    per: list[str]
    name: str | None


class Graph(TypedDict):
    flows: list[GraphFlow]
    """The job's own flow is the first."""
    steps: dict[str, StepSpec]
    restartable: bool
    params: dict[str, Any] | None
    files: NotRequired[dict[str, bool]]
    """The parameters that name input files, each with whether every run needs it."""
    deadline: NotRequired[float]
    """The seconds after its first launch by which an instance should have completed."""
    limits: NotRequired[list[LimitSpec]]
    last_run_per: NotRequired[list[str]]


def is_warning(graph: Graph, step_name: str, exit_code: str) -> bool:
    """Whether an exit code is a warning, which it is unless the flow routes on it.

    A pattern that also matches plain COMPLETED, such as `*`, does not count as routing on it.
    """
    if exit_code in PLAIN_EXIT_CODES or graph["steps"].get(step_name, {}).get("handles_failure"):
        return False
    places = [flow["nodes"][step_name] for flow in graph["flows"] if step_name in flow["nodes"]]
    patterns = [[each["pattern"] for each in place.get("on", ())] for place in places]
    taken = [next((each for each in listed if matches(each, exit_code)), "*") for listed in patterns]
    return not taken or any(matches(each, Status.COMPLETED) for each in taken)


def in_parallel(one: StepSpec, other: StepSpec) -> bool:
    """Whether two steps are in different branches of one split."""
    for mine, theirs in zip(one.get("branches", ()), other.get("branches", ()), strict=False):
        if mine != theirs:
            return mine[0] == theirs[0]
    return False
