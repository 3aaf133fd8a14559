"""Checks that a job which somebody else launched did not start before its member's dependencies were met."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from functools import cache

from batch_celery.pipelines.rules.records import DependencyRecord, DependencyState, MemberRecord
from batch_celery.pipelines.rules.run_state import RunState


def late(
    run: RunState, member: MemberRecord, moment: datetime, ended_at: Callable[[int], datetime | None]
) -> str | None:
    """The name of a dependency that had not been met by `moment`.

    `ended_at` gives the end of an execution by its id.
    """

    def ended_later(execution_id: int | None) -> bool:
        end = None if execution_id is None else ended_at(execution_id)
        return end is not None and end > moment

    @cache
    def finished_later(member: MemberRecord, alone: bool) -> bool:
        own = (
            ended_later(member.execution_id) if member.kind == "job" and member.own.runs else unmet(member) is not None
        )
        below = () if alone or not member.children.total else run.members.find("parent_id", member.id)
        return own or any(finished_later(child, False) for child in below)

    def met_later(dependency: DependencyRecord) -> bool:
        if dependency.required_id is None:
            return ended_later(dependency.found_execution_id)
        return finished_later(run.members[dependency.required_id], run.spec(dependency)["wait"] == "job_final")

    def unmet(member: MemberRecord) -> str | None:
        ignored = run.ignored_by(member)
        for declarer in run.path_to(member):
            dependencies = run.dependencies.find("member_id", declarer.id)
            met = [
                dependency
                for dependency in dependencies
                if dependency.state is DependencyState.FULFILLED and dependency.id not in ignored
            ]
            later = [dependency for dependency in met if met_later(dependency)]
            if later and (later == met or not run.plan[declarer.key]["any"]):
                return later[0].found
        return None

    return unmet(member)
