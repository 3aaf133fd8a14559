"""What is known about one member and one dependency of a run. `store.formats` says how each is stored."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypeVar

from batch_celery.model.caching import cached_property
from batch_celery.pipelines.definition.plan import ROOT, MemberKind, ProfileSpec
from batch_celery.pipelines.definition.profiles import Profile, load_profile

ROOT_ID = 0
"""The id of the member that stands for the pipeline itself."""

Suspension = Literal["alone", "subtree"]


class MemberState(StrEnum):
    WAITING = "WAITING"
    """It waits for its dependencies, for a resume or for the delay of a rerun."""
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


class Activity(StrEnum):
    """Why a member keeps its pipeline from ending. The root counts these, so that no one has to load every member."""

    BUSY = "busy"
    """Its job is running, is about to be launched, or has a rerun coming."""
    JOB_RUNNING = "running"
    SUSPENDED = "suspended"
    PENDING = "pending"
    """It has ended in a pending state, and waits for `set_state`."""
    WAITS_OUTSIDE = "outside"
    STUCK = "stuck"
    """It needs a rerun or an operator."""


class Receipt(NamedTuple):
    """Numbers a submission from a step with `database=`. The step commits its count of them in its checkpoint."""

    instance_id: int
    claim_id: str
    number: int


@dataclass(frozen=True)
class Submission:
    """A step's request to add a child to its member."""

    key: str
    tag: str
    params: dict[str, Any]
    receipt: Receipt | None = None
    error: str | None = None
    """Why the child could not be added."""


@dataclass
class MemberParams:
    values: dict[str, Any] = field(default_factory=dict)
    """All of them. Its children inherit these."""
    submitted: dict[str, Any] = field(default_factory=dict)
    """Those that were passed to `submit`."""
    converted: dict[str, Any] = field(default_factory=dict)
    """Those that its job converted or filled in when it was launched."""


@dataclass
class OwnWork:
    """How a member's own work has gone, apart from its children's."""

    state: str | None = None
    """The exit state that it ended in."""
    extra_states: list[str] = field(default_factory=list)
    """Its job's warnings and custom exit code. Only the highest can be `state`, but dependencies see them all."""
    final_at: datetime | None = None
    runs: int = 0
    last_status: str | None = None
    needs_new_instance: bool = False
    """Its job completed in a restartable state, or is to run again from its start. Its instance no longer counts."""


@dataclass
class Children:
    """Counts of a member's children, so that a change to one child never loads the others."""

    total: int = 0
    open: int = 0
    """How many are neither final nor cancelled."""
    cancelled: int = 0
    """How many descendants, at any depth, were cancelled."""
    states: dict[str, int] = field(default_factory=dict)
    """How many have each exit state, after translation."""
    extra_states: list[str] = field(default_factory=list)
    """The `extra_states` of its final descendants."""


@dataclass
class Waits:
    """How a member's dependencies stand, so that a change to one dependency never loads the others."""

    passed: bool = False
    """Its dependencies have let it start, or have had it skipped. They are not checked again."""
    only_external: bool = False
    """It waits for a run outside the pipeline, and for nothing else."""
    internal_counts: dict[str, int] = field(default_factory=dict)
    """How many of the internal dependencies that it declared are in each state."""
    external_ids: list[int] = field(default_factory=list)
    """The external dependencies that it declared."""
    ignored: list[int] = field(default_factory=list)
    """The dependencies that it alone ignores."""
    ignored_in_subtree: list[int] = field(default_factory=list)
    """The dependencies that it and its descendants ignore."""
    ignore_count: int = 0
    """How often it or a descendant was told to ignore one of the dependencies that it declared."""
    repeated_ids: list[int] = field(default_factory=list)
    """The dependencies in its `AnyOf` whose members were run again. It waits for these, whatever else is met."""


@dataclass
class Ranking:
    """The exit states that a member can have, and the one that counts towards its parent's."""

    profile_spec: ProfileSpec = None
    warnings: list[str] = field(default_factory=list)
    """The states that came from warnings of its own steps or its descendants'. They are added to its profile."""
    given_to_parent: str | None = None
    """Its exit state, after translation, as the parent's `children.states` counts it."""

    @cached_property
    def profile(self) -> Profile:
        return load_profile(self.profile_spec).including(self.warnings)

    def use_profile(self, spec: ProfileSpec) -> None:
        self.profile_spec = spec
        vars(self).pop("profile", None)

    def warn(self, state: str) -> None:
        if state not in self.warnings:
            self.warnings = [*self.warnings, state]
            self.use_profile(self.profile_spec)


@dataclass
class TriggerHistory:
    fired: dict[str, int] = field(default_factory=dict)
    """How often each trigger has fired, by its index in the plan."""
    last_ended: str | None = None
    """The exit state for which a pipeline's or milestone's `ended` triggers last fired."""


@dataclass
class Submissions:
    """The submissions of a member's steps that have not become children yet."""

    staged: list[Submission] = field(default_factory=list)
    """From steps with `database=`. They could not commit with their step, so they wait until the job is final."""
    unsent: list[Submission] = field(default_factory=list)
    """Those that failed. A rerun tries them again."""


@dataclass(eq=False, kw_only=True)
class MemberRecord:
    """One member of a run: its place in the tree, where it stands, and one part for each concern of the rules."""

    id: int
    name: str
    definition: str
    """The name of the job or pipeline that it runs."""
    kind: MemberKind = "job"
    key: str = ROOT
    """Its entry in the plan."""
    path: str
    """Like `key`, but with the tags of submitted members, so that it is unique in the run."""
    ancestor_ids: list[int] = field(default_factory=list)
    """The root first."""
    created_at: datetime

    state: MemberState = MemberState.WAITING
    exit_state: str | None = None
    """The highest of its own exit state and its children's."""
    instance_id: int | None = None
    execution_id: int | None = None
    closed_at: datetime | None = None
    suspended: Suspension | None = None
    cancelling: bool = False
    replaced: bool = False
    """The trigger that added it has fired again. Dependencies now mean the newer member."""
    error: str | None = None
    note: str | None = None
    activities: list[Activity] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """The paths of the children that a downstream rerun took away. If they come back, they run as new instances."""

    params: MemberParams = field(default_factory=MemberParams)
    own: OwnWork = field(default_factory=OwnWork)
    children: Children = field(default_factory=Children)
    waits: Waits = field(default_factory=Waits)
    ranking: Ranking = field(default_factory=Ranking)
    triggers: TriggerHistory = field(default_factory=TriggerHistory)
    submissions: Submissions = field(default_factory=Submissions)

    @property
    def parent_id(self) -> int | None:
        return self.ancestor_ids[-1] if self.ancestor_ids else None

    @property
    def profile(self) -> Profile:
        return self.ranking.profile

    @cached_property
    def path_key(self) -> str:
        return key_of(self.path)

    @property
    def label(self) -> str:
        return self.path or self.name

    @property
    def skipped(self) -> bool:
        return self.own.state is not None and self.own.state == self.profile.unreachable and not self.own.runs

    def with_extras(self, state: str, *, alone: bool = False) -> list[str]:
        """A state that it has, followed by its extra states. `alone` leaves out those of its descendants."""
        if self.profile.kind(state) != "final":
            return [state]
        return list(dict.fromkeys([state, *self.own.extra_states, *(() if alone else self.children.extra_states)]))

    def adopt_extras(self, child: MemberRecord, translate: Mapping[str, str]) -> None:
        if child.state is MemberState.FINAL:
            extras = (translate.get(each, each) for each in (*child.own.extra_states, *child.children.extra_states))
            self.children.extra_states = sorted({*self.children.extra_states, *extras})


@dataclass(eq=False, kw_only=True)
class RootRecord(MemberRecord):
    """The member that stands for the pipeline itself. It also holds what belongs to the whole run."""

    member_count: int = 0
    """How many members were ever added, which is the id of the next."""
    dependency_count: int = 0
    """The same for dependencies."""
    activity_counts: dict[str, int] = field(default_factory=dict)
    """How many members have each `Activity`."""
    reruns_due: dict[str, datetime] = field(default_factory=dict)
    """When each delayed rerun is due, by the member's id."""
    resumes_due: dict[str, datetime] = field(default_factory=dict)
    """The same for `resume(at=...)`."""


@dataclass(eq=False)
class DependencyRecord:
    """One dependency. It applies to the member that declared it and to that member's descendants."""

    id: int
    member_id: int
    target: str
    required_id: int | None = None
    state: DependencyState = DependencyState.DEFERRED

    position: int = 0
    """Its index among the member's dependencies in the plan."""
    external: bool = False
    fixed: bool = False
    """A member has acted on the run that was found. Until then, each piece of news repeats the search."""
    found: str | None = None
    """Describes the member or the external run that it is bound to."""
    found_execution_id: int | None = None
    found_pipeline_id: int | None = None
    found_member_id: int | None = None
    same: dict[str, str] = field(default_factory=dict)
    """The implied parameters that the last search matched on, as text for operators."""
    reason: str | None = None


R = TypeVar("R", MemberRecord, DependencyRecord)


def count(counts: dict[str, int], key: str | None, by: int) -> None:
    """Add `by` to a count, and remove a count that reaches zero."""
    if key is not None:
        counts[str(key)] = counts.get(key, 0) + by
        if not counts[key]:
            del counts[key]


def key_of(path: str) -> str:
    """A digest of a path, which is short enough for the database to index."""
    return hashlib.sha256(path.encode(errors="backslashreplace")).hexdigest()
