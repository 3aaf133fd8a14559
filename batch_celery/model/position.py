"""Where an execution stands in its graph, as JSON. The keys are stored. `interpreter` explains lanes and scopes."""

from collections.abc import MutableMapping
from typing import NotRequired, TypedDict


class StepRecord(TypedDict):
    """The latest execution of a step in the instance."""

    status: str
    exit_code: str
    starts: int
    unused: int
    """Starts that were stopped while still queued, which do not count against `start_limit`."""
    visit: int
    """Shared by the executions that continue one another's work."""
    run: int
    """The `Position.run` that last reached the step."""
    order: int
    """The value of `Position.reached` at that moment."""
    stale: NotRequired[int]
    """Set if a loop has begun another pass since this execution. It is the run in which that happened."""
    before_handling: NotRequired["StepRecord | None"]
    """Present if the step last ran as a failure handler. It is the latest execution in its ordinary place, if any."""


class Result(TypedDict):
    """How a lane finished."""

    status: str
    aborted: NotRequired[bool]
    cause: NotRequired[str | None]
    """The step whose failure led here."""
    lost: NotRequired[bool]
    problem: NotRequired[list[str]]
    """The type and message of an error in the flow itself."""


class Lane(TypedDict):
    scope: str
    flow: int
    node: str
    """The name of the element at which the lane stands."""
    parent: str | None
    previous: str | None
    """The step that has just run. If it failed, going on marks it as ABANDONED."""
    last: str | None
    """The step that `ctx.previous` shows."""
    handler: bool
    """The lane is a failure handler, or is inside one."""
    open: NotRequired[int]
    """How many inner lanes have not finished."""
    results: NotRequired[dict[str, Result]]
    """By the id of the inner lane."""
    failing: NotRequired[Result]
    """The result with which the lane finishes once its failure handler has run."""


class Position(TypedDict):
    run: int
    """Counts the executions of the instance, from 1."""
    steps: MutableMapping[str, StepRecord]
    halted: dict[str, int]
    """Each `stop` that has halted the instance, with the first run in which it did."""
    passed: list[str]
    """The `stop` transitions that have let this run through."""
    lanes: dict[str, Lane]
    lane_count: int
    endings: dict[str, dict[str, str]]
    """By scope and then by status, the exit code that the scope has if it finishes with that status."""
    worked: bool
    """This run has started a step."""
    reached: int
    """How many steps this run has started or passed over."""
    questions: int
    """How often deciders and job listeners have been called in the instance."""
    accepts_changed_files: NotRequired[bool]
    """This restart goes on even if a file has changed since a completed step read it."""
    scheduled: NotRequired[bool]
    """A schedule or a backfill waits to hear of this execution's end."""


def next_position(earlier: Position | None) -> Position:
    """The position of a new execution. It holds only history: a restart walks the flow again from its start."""
    return Position(
        run=earlier["run"] + 1 if earlier else 1,
        steps=earlier["steps"] if earlier else {},
        halted=earlier["halted"] if earlier else {},
        passed=[],
        lanes={},
        lane_count=0,
        endings={},
        worked=False,
        reached=0,
        questions=earlier["questions"] if earlier else 0,
    )
