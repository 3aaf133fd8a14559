"""Where an execution stands in its graph, as JSON. The interpreter says what lanes and scopes are."""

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
    order: int
    """When that run last reached it."""
    stale: NotRequired[int]
    """The run in which a loop began another pass, so that this execution is of the pass before."""
    before_handling: NotRequired["StepRecord | None"]
    """Present if this execution was a failure handler's: the latest one that was not."""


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
    parent: str | None
    previous: str | None
    """The step that going on would abandon, if it failed."""
    last: str | None
    """The step that `ctx.previous` shows."""
    handler: bool
    open: NotRequired[int]
    results: NotRequired[dict[str, Result]]
    """By the id of the inner lane."""
    failing: NotRequired[Result]
    """The result that waits for a `fail(after=)` handler."""


class Position(TypedDict):
    run: int
    steps: MutableMapping[str, StepRecord]
    halted: dict[str, int]
    """Each `stop` that has halted the instance, with the first run in which it did."""
    passed: list[str]
    lanes: dict[str, Lane]
    lane_count: int
    endings: dict[str, dict[str, str]]
    worked: bool
    reached: int
    questions: int
    """How often deciders and job listeners have been called in the instance."""
    accepts_changed_files: NotRequired[bool]
    """This restart goes on even if a file has changed since a completed step read it."""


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
