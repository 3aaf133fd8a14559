"""The members and dependencies of one run of a pipeline, in memory. Only those that the rules ask for are loaded."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Generic, TypeVar

from batch_celery.model.caching import cached_property
from batch_celery.model.status import NOOP, Status
from batch_celery.pipelines import profiles


class MemberState(StrEnum):
    WAITING = "WAITING"
    """For its dependencies, for a resume or for the delay of a rerun."""
    READY = "READY"
    """Its job is about to be launched."""
    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    """Its own work has ended, but its exit state or a descendant is not final."""
    FINAL = "FINAL"
    BLOCKED = "BLOCKED"
    """A dependency can no longer be met, and the member cannot be skipped."""
    CANCELLED = "CANCELLED"
    ERROR = "ERROR"
    """A condition raised, its job could not be launched, or its exit code has no state."""

    @property
    def is_closed(self) -> bool:
        return self in (MemberState.FINAL, MemberState.CANCELLED)


class DependencyState(StrEnum):
    OPEN = "OPEN"
    DEFERRED = "DEFERRED"
    """Nothing that it could require exists yet."""
    OPTIONAL = "OPTIONAL"
    """The same, but the member does not wait for that to change."""
    FULFILLED = "FULFILLED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    BROKEN = "BROKEN"
    DROPPED = "DROPPED"


@dataclass(eq=False)
class Node:
    """One member. It keeps counts of its children and dependencies, so that one change never needs all of them."""

    id: int
    parent_id: int | None
    name: str
    definition: str
    path: str
    created_at: datetime
    state: MemberState = MemberState.WAITING
    exit_state: str | None = None
    """Merged from its own state and its children's."""
    instance_id: int | None = None
    execution_id: int | None = None
    closed_at: datetime | None = None

    key: str = ""
    kind: str = "job"
    line: list[int] = field(default_factory=list)
    """Its ancestors, the root first."""
    params: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    """The parameters that it was submitted with."""
    typed: dict[str, Any] = field(default_factory=dict)
    """The parameters that its job converted or filled in when it was launched."""
    states: list[dict[str, Any]] | None = None
    warnings: list[str] = field(default_factory=list)
    """The states that came from steps' warnings, here or below. They count even if its profile lacks them."""
    own_extras: list[str] = field(default_factory=list)
    """Its job's warnings and the custom ending beside them, since only one of those can be its state."""
    child_extras: list[str] = field(default_factory=list)
    """The same for its final descendants."""
    own_state: str | None = None
    own_final_at: datetime | None = None
    passed: bool = False
    """Its dependencies have let it through, or have had it skipped."""
    runs: int = 0
    last_status: str | None = None
    afresh: bool = False
    """Its job completed in a restartable state, so a rerun takes a new instance."""
    suspended: str | None = None
    """alone or subtree."""
    cancelling: bool = False
    replaced: bool = False
    error: str | None = None
    note: str | None = None
    unsent: list[dict[str, Any]] = field(default_factory=list)
    """Submissions that could not be carried out, for a rerun to try again."""
    staged: list[dict[str, Any]] = field(default_factory=list)
    """Submissions that wait for its own state to be final, since they could not commit with their step."""
    fired: dict[str, int] = field(default_factory=dict)
    reported: str | None = None
    """The exit state for which a pipeline's or milestone's `ended` triggers last fired."""

    children: int = 0
    open_children: int = 0
    cancelled: int = 0
    """How many descendants were cancelled."""
    child_states: dict[str, int] = field(default_factory=dict)
    contributes: str | None = None

    tally: dict[str, int] = field(default_factory=dict)
    """Its internal dependencies, by state."""
    externals: list[int] = field(default_factory=list)
    waivers: int = 0
    """How often one of its dependencies has been ignored, here or below."""
    ignores: list[int] = field(default_factory=list)
    subtree_ignores: list[int] = field(default_factory=list)
    waits_outside: bool = False
    activities: list[str] = field(default_factory=list)

    # Only the root has these.
    member_count: int = 0
    need_count: int = 0
    census: dict[str, int] = field(default_factory=dict)
    """How many members have each activity."""
    reruns_due: dict[str, datetime] = field(default_factory=dict)
    resumes_due: dict[str, datetime] = field(default_factory=dict)

    @cached_property
    def profile(self) -> profiles.Profile:
        return profiles.revive(self.states).including(self.warnings)

    @cached_property
    def path_key(self) -> str:
        return key_of(self.path)

    @property
    def label(self) -> str:
        return self.path or self.name

    @property
    def skipped(self) -> bool:
        return self.own_state is not None and self.own_state == self.profile.unreachable and not self.runs

    def use_profile(self, states: list[dict[str, Any]] | None) -> None:
        self.states = states
        vars(self).pop("profile", None)

    def warn(self, state: str) -> None:
        if state not in self.warnings:
            self.warnings = [*self.warnings, state]
            self.use_profile(self.states)

    def with_extras(self, state: str, *, alone: bool = False) -> list[str]:
        """A state that it has, followed by those that this one outranks. `alone` leaves out its descendants'."""
        if self.profile.kind(state) != "final":
            return [state]
        return list(dict.fromkeys([state, *self.own_extras, *(() if alone else self.child_extras)]))

    def adopt_extras(self, child: Node, translate: Mapping[str, str]) -> None:
        if child.state is MemberState.FINAL:
            extras = (translate.get(each, each) for each in (*child.own_extras, *child.child_extras))
            self.child_extras = sorted({*self.child_extras, *extras})

    def state_after(self, status: str, exit_code: str, warnings: Collection[str]) -> str | None:
        """The state that its job's end gives it, if there is one."""
        own = self.profile.state_of(status, exit_code)
        warned = self.profile.warning_states(warnings)
        is_plain, self.own_extras = exit_code in (Status.COMPLETED, NOOP), []
        # A warning never lets a job past an ending that needs an operator.
        if not warned or (not is_plain if own is None else self.profile.kind(own) != "final"):
            return own
        for state in warned:
            if self.profile.kind(state) in (None, "final"):
                self.warn(state)
                self.own_extras.append(state)
        # With no profile, nobody has said that a warning matters more than the ending that the flow chose.
        if self.states is None and not is_plain:
            self.own_extras.append(exit_code)
        return self.profile.highest(warned if is_plain or own is None else [*warned, own])


@dataclass(eq=False)
class Need:
    """One dependency, which the descendants of the member that declared it share."""

    id: int
    member_id: int
    target: str
    required_id: int | None = None
    state: DependencyState = DependencyState.DEFERRED

    position: int = 0
    """Among the dependencies of the member's definition."""
    external: bool = False
    fixed: bool = False
    """An external dependency is searched for again and again, until a member has acted on the verdict."""
    found: str | None = None
    found_execution_id: int | None = None
    found_pipeline_id: int | None = None
    found_member_id: int | None = None
    same: dict[str, str] = field(default_factory=dict)
    """The parameters that the last search matched without being told to, as text to show."""
    reason: str | None = None


R = TypeVar("R", Node, Need)


class Records(Generic[R]):
    """Finds records by an attribute, and calls `load` the first time that it is asked for each value."""

    def __init__(self, attributes: tuple[str, ...], load: Callable[[str, Any], list[R]] | None) -> None:
        self.known: dict[int, R] = {}
        self._attributes = attributes
        self._load: Callable[[str, Any], list[R]] | None = load
        self._index: dict[tuple[str, Any], dict[int, R]] = defaultdict(dict)
        self._loaded: set[tuple[str, Any]] = set()

    def __getitem__(self, record_id: int) -> R:
        return self.known[record_id] if record_id in self.known else self.find("id", record_id)[0]

    def find(self, attribute: str, value: Any) -> list[R]:
        if self._load is not None and (attribute, value) not in self._loaded:
            self._loaded.add((attribute, value))
            for record in self._load(attribute, value):
                if record.id not in self.known:
                    self.track(record)
        found = sorted(self._index[attribute, value].items())
        return [
            record for _, record in found if getattr(record, attribute) == value and self.known.get(record.id) is record
        ]

    def track(self, record: R) -> None:
        """Call this for a new record, and after changing an attribute that records are found by."""
        self.known[record.id] = record
        for attribute in ("id", *self._attributes):
            self._index[attribute, getattr(record, attribute)][record.id] = record

    def complete(self, records: Iterable[R]) -> None:
        """These are all that there are, so nothing is loaded from now on."""
        self._load = None
        for record in records:
            if record.id not in self.known:
                self.track(record)

    def forget(self, record: R) -> None:
        """Only after `complete`, or it would be loaded again."""
        del self.known[record.id]


class Ledger:
    def __init__(
        self,
        load_nodes: Callable[[str, Any], list[Node]] | None = None,
        load_needs: Callable[[str, Any], list[Need]] | None = None,
    ) -> None:
        self.nodes = Records[Node](("parent_id", "name", "definition", "path_key", "state", "instance_id"), load_nodes)
        self.needs = Records[Need](("member_id", "target", "required_id", "state"), load_needs)

    @property
    def root(self) -> Node:
        return self.nodes[0]

    def at(self, path: str) -> Node | None:
        return next(iter(self.nodes.find("path_key", key_of(path))), None)

    def called(self, name: str) -> list[Node]:
        return list(dict.fromkeys([*self.nodes.find("name", name), *self.nodes.find("definition", name)]))

    def lineage(self, node: Node) -> list[Node]:
        """From the root down to the member itself."""
        return [*(self.nodes[each] for each in node.line), node]

    def subtree(self, node: Node) -> Iterator[Node]:
        """A member and its descendants, leaving out those that are closed."""
        pending = [node]
        for each in pending:
            if not each.state.is_closed:
                yield each
                pending += self.nodes.find("parent_id", each.id) if each.open_children else ()

    def is_suspended(self, node: Node) -> bool:
        return node.suspended is not None or any(self.nodes[each].suspended == "subtree" for each in node.line)

    def ignored_by(self, node: Node) -> set[int]:
        return {*node.ignores, *(need_id for each in self.lineage(node) for need_id in each.subtree_ignores)}

    def enlist(self, need: Need) -> None:
        """Count a dependency in with those of the member that declared it."""
        node = self.nodes[need.member_id]
        if need.external:
            node.externals.append(need.id)
        else:
            count(node.tally, need.state, 1)

    def mark(self, need: Need, state: DependencyState, reason: str | None = None) -> None:
        if not need.external:
            tally = self.nodes[need.member_id].tally
            count(tally, need.state, -1)
            count(tally, state, 1)
        need.state, need.reason = state, reason
        self.needs.track(need)


def count(counts: dict[str, int], key: str | None, by: int) -> None:
    if key is not None:
        counts[str(key)] = counts.get(key, 0) + by
        if not counts[key]:
            del counts[key]


def key_of(path: str) -> str:
    return hashlib.sha256(path.encode(errors="backslashreplace")).hexdigest()
