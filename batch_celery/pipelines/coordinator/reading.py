"""Reads a run for operators, with what has happened since its last evaluation. It needs none of the user's code."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.engine.repository import Repository
from batch_celery.model import codec, times
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.status import Status
from batch_celery.pipelines.coordinator import unknown_names
from batch_celery.pipelines.definition.plan import external_names
from batch_celery.pipelines.rules import job_status, matching, standing, views
from batch_celery.pipelines.rules.notices import StatusNotice
from batch_celery.pipelines.rules.records import DependencyRecord, DependencyState, MemberState
from batch_celery.pipelines.rules.run_state import RunState
from batch_celery.pipelines.store import execution_rows, formats, inbox, job_rows, outside_runs, plans, stored_run
from batch_celery.pipelines.store.formats import Row
from batch_celery.repository.columns import clock

_SEARCHES = 20
"""How many different searches for external runs one read makes at most."""
_BEGUN = (MemberState.RUNNING, MemberState.READY, MemberState.FINISHED, MemberState.ERROR, MemberState.BLOCKED)
_SENTENCES = 3


class Glance(NamedTuple):
    """A run in brief. Its cost does not grow with the members that are over or have yet to begin."""

    total: int
    settled: int
    running: int
    queued: int
    troubled: list[tuple[str, str]]
    """The path and the status of every member that needs help, or whose job has failed and is to be rerun."""
    sentences: list[str]


def whole(repository: Repository, pipeline_id: int, jobs: Mapping[str, JobDefinition]) -> RunState:
    with repository.read() as connection:
        unread = inbox.read(connection, pipeline_id).values()
        run = stored_run.whole_run(repository, connection, pipeline_id)
        _catch_up(repository, connection, pipeline_id, run, unread, jobs)
        _look_outside(connection, pipeline_id, run, list(run.dependencies.known.values()))
    return run


def glance(
    repository: Repository, connection: sa.Connection, pipeline_id: int, jobs: Mapping[str, JobDefinition]
) -> Glance:
    counts = job_rows.count_states(connection, pipeline_id)
    total, settled = sum(counts.values()), sum(count for state, count in counts.items() if state.is_closed)
    if total == settled:
        return Glance(total, settled, 0, 0, [], [])
    unread = inbox.read(connection, pipeline_id).values()
    run = stored_run.StoredRunState(connection, pipeline_id, plans.of_members(repository, connection, pipeline_id))
    begun = [member for state in _BEGUN if state in counts for member in run.members.find("state", state)]
    begun += [run.members[each] for each in job_rows.waiting_ids(connection, pipeline_id, has_run=True)]
    waiting = job_rows.waiting_ids(connection, pipeline_id, has_run=False, limit=_SENTENCES)
    _catch_up(repository, connection, pipeline_id, run, unread, jobs)
    everyone = list(dict.fromkeys([*begun, *(run.members[each] for each in waiting)]))
    troubled = [each for each in everyone if standing.needs_help(each) or str(each.id) in run.root.reruns_due]
    told = list(dict.fromkeys([*troubled, *(each for each in everyone if each.state is MemberState.WAITING)]))
    told = told[:_SENTENCES] or [each for each in everyone if each.suspended][:_SENTENCES]
    declarers = dict.fromkeys(each for member in told for each in run.path_to(member))
    outside = [run.dependencies[each] for declarer in declarers for each in declarer.waits.external_ids]
    _look_outside(connection, pipeline_id, run, outside)
    statuses = [standing.own_status(run, each) for each in everyone if each.kind == "job"]
    return Glance(
        total,
        settled,
        statuses.count(standing.RUNNING),
        statuses.count(standing.QUEUED),
        [(each.path, standing.ended(run, each) or each.state) for each in troubled],
        [sentence for each in told if (sentence := next(views.sentences(run, each), None))],
    )


def _catch_up(
    repository: Repository,
    connection: sa.Connection,
    pipeline_id: int,
    run: RunState,
    unread: Iterable[object],
    jobs: Mapping[str, JobDefinition],
) -> None:
    run.zone = repository.settings.timezone
    run.unknown_names = unknown_names.hints(connection, external_names(run.plan), jobs)
    run.jobs = job_rows.facts(connection, pipeline_id)
    for notice in (each for each in unread if isinstance(each, StatusNotice)):
        warnings = execution_rows.warnings_of(repository, connection, notice.execution_id, notice.status)
        for member in run.members.find("instance_id", notice.instance_id):
            job_status.show(member, notice, warnings)
            if notice.status == Status.ABANDONED:
                job_status.show_abandoned(run, member, notice.execution_id)


class _Outside(NamedTuple):
    execution_id: int
    is_running: bool
    ended_at: datetime | None
    pipeline_id: int
    """That of the pipeline that has it as a member, or else its own instance."""
    is_member: bool


def _look_outside(
    connection: sa.Connection, pipeline_id: int, run: RunState, dependencies: Iterable[DependencyRecord]
) -> None:
    """Name the external runs that have been launched, or are too old. No notice tells a pipeline of either."""
    searched: dict[str, _Outside | None] = {}

    def latest(dependency: DependencyRecord, within: float | None) -> _Outside | None:
        spec, params = run.spec(dependency), run.members[dependency.member_id].params
        values = dependency.same | params.values | params.converted
        same = {name: values.get(name) for name in (*dependency.same, *spec["same"])}
        if (key := repr((dependency.target, same, within))) not in searched and len(searched) < _SEARCHES:
            since = None if within is None else clock(connection) - timedelta(seconds=within)
            texts = {name: texts for name, value in same.items() if (texts := matching.search_texts(value))}
            rows = outside_runs.runs(connection, dependency.target, pipeline_id, since, texts)
            searched[key] = next(filter(None, (_matching(row, same, spec.get("implied", False)) for row in rows)), None)
        return searched.get(key)

    for dependency in dependencies:
        member, spec = run.members[dependency.member_id], run.spec(dependency)
        is_over = dependency.fixed or dependency.state in (DependencyState.BROKEN, DependencyState.DROPPED)
        if not dependency.external or is_over or member.state.is_closed or "where" in spec["conditions"]:
            continue
        found = latest(dependency, spec["within"])
        if found and found.is_running and found.execution_id != dependency.found_execution_id:
            # Between pipelines, an evaluation may have passed over the latest run, so its choice stands.
            is_plain = dependency.found_pipeline_id is None and not found.is_member
            if dependency.found is None or is_plain or dependency.found_pipeline_id == found.pipeline_id:
                dependency.found = f"{dependency.target} (execution {found.execution_id})"
                dependency.found_execution_id = found.execution_id
                if dependency.state is not DependencyState.OPTIONAL:
                    run.set_status(dependency, DependencyState.OPEN)
        elif found is None and dependency.found is None and spec["within"] is not None:
            old = latest(dependency, None)
            if old is not None and old.ended_at is not None:
                ended = times.show(old.ended_at, run.zone)
                run.too_old[dependency.id] = f"the latest, execution {old.execution_id}, ended too early, at {ended}"


def _matching(row: Row, same: Mapping[str, Any], implied: bool) -> _Outside | None:
    if "details" in row:
        member = formats.load_member(row)
        params = member.params.values | member.params.converted
        is_running = member.state is MemberState.RUNNING
        found = _Outside(member.execution_id or 0, is_running, member.closed_at, row["pipeline_id"], True)
    else:
        params = codec.loads(row["params"])
        found = _Outside(row["id"], Status(row["status"]).is_running, row["ended_at"], row["instance_id"], False)
    matches = all(matching.same(value, params[name]) if name in params else implied for name, value in same.items())
    return found if matches else None
