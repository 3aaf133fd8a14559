"""The members and dependencies of one run of a pipeline, in memory. Only those that the rules ask for are loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, tzinfo
from typing import Generic, NamedTuple, TypeVar, cast

from batch_celery.pipelines.definition.plan import DependencySpec, Plan
from batch_celery.pipelines.rules.records import (
    ROOT_ID,
    DependencyRecord,
    DependencyState,
    MemberRecord,
    RootRecord,
    count,
    key_of,
)

R = TypeVar("R", MemberRecord, DependencyRecord)


class Records(Generic[R]):
    """Finds records by an attribute, and calls `load` the first time that it is asked for each value."""

    def __init__(self, attributes: tuple[str, ...], load: Callable[[str, object], list[R]] | None) -> None:
        self.known: dict[int, R] = {}
        self._attributes = attributes
        self._load: Callable[[str, object], list[R]] | None = load
        self._index: dict[tuple[str, object], dict[int, R]] = defaultdict(dict)
        self._loaded: set[tuple[str, object]] = set()

    def __getitem__(self, record_id: int) -> R:
        return self.known[record_id] if record_id in self.known else self.find("id", record_id)[0]

    def find(self, attribute: str, value: object) -> list[R]:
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
        """Add all the stored records at once. Nothing is loaded after this."""
        self._load = None
        for record in records:
            if record.id not in self.known:
                self.track(record)

    def forget(self, record: R) -> None:
        """Remove a record. Call `complete` first, or the record would be loaded again."""
        del self.known[record.id]


class JobFacts(NamedTuple):
    """What only a member's execution knows."""

    ended: str | None = None
    """FAILED or STOPPED."""
    error: str | None = None
    waits: str | None = None
    """Why a running job has nothing in a slot: "slot", "limit" or "sleep"."""


class RunState:
    """`plan` is the one that the members follow. A restart replaces it."""

    def __init__(
        self,
        plan: Plan,
        load_members: Callable[[str, object], list[MemberRecord]] | None = None,
        load_dependencies: Callable[[str, object], list[DependencyRecord]] | None = None,
    ) -> None:
        self.plan = plan
        self.unknown_names: dict[str, str] = {}
        """For views: a sentence about each name that an external dependency requires, and that nothing has."""
        self.jobs: dict[int, JobFacts] = {}
        """For views: how the open members' jobs stand, by their executions' ids."""
        self.too_old: dict[int, str] = {}
        """For views: a clause about the run that `within` rules out, by the dependency's id."""
        self.zone: tzinfo = UTC
        """For views: the time zone of their sentences."""
        self.members = Records[MemberRecord](
            ("parent_id", "name", "definition", "path_key", "state", "instance_id"), load_members
        )
        self.dependencies = Records[DependencyRecord](
            ("member_id", "target", "required_id", "state"), load_dependencies
        )

    @property
    def root(self) -> RootRecord:
        return cast(RootRecord, self.members[ROOT_ID])

    def spec(self, dependency: DependencyRecord) -> DependencySpec:
        return self.plan[self.members[dependency.member_id].key]["needs"][dependency.position]

    def at(self, path: str) -> MemberRecord | None:
        return next(iter(self.members.find("path_key", key_of(path))), None)

    def called(self, name: str) -> list[MemberRecord]:
        """The members that have this name, or run a job or pipeline of this name."""
        return list(dict.fromkeys([*self.members.find("name", name), *self.members.find("definition", name)]))

    def path_to(self, member: MemberRecord) -> list[MemberRecord]:
        """The member's ancestors, from the root down, and then the member itself."""
        return [*(self.members[each] for each in member.ancestor_ids), member]

    def subtree(self, member: MemberRecord) -> Iterator[MemberRecord]:
        """A member and its descendants, leaving out those that are closed."""
        pending = [member]
        for each in pending:
            if not each.state.is_closed:
                yield each
                pending += self.members.find("parent_id", each.id) if each.children.open else ()

    def is_suspended(self, member: MemberRecord) -> bool:
        return member.suspended is not None or any(
            self.members[each].suspended == "subtree" for each in member.ancestor_ids
        )

    def ignored_by(self, member: MemberRecord) -> set[int]:
        """The ids of the dependencies that do not apply to this member."""
        return {
            *member.waits.ignored,
            *(dependency_id for each in self.path_to(member) for dependency_id in each.waits.ignored_in_subtree),
        }

    def register(self, dependency: DependencyRecord) -> None:
        """Add a dependency to the counts of the member that declared it."""
        member = self.members[dependency.member_id]
        if dependency.external:
            member.waits.external_ids.append(dependency.id)
        else:
            count(member.waits.internal_counts, dependency.state, 1)

    def set_status(self, dependency: DependencyRecord, state: DependencyState, reason: str | None = None) -> None:
        """Change a dependency's state, and keep its member's counts in step."""
        if not dependency.external:
            counts = self.members[dependency.member_id].waits.internal_counts
            count(counts, dependency.state, -1)
            count(counts, state, 1)
        dependency.state, dependency.reason = state, reason
        self.dependencies.track(dependency)
