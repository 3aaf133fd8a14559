"""Members as operators read them, with what each one waits for in sentences."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice

from batch_celery.model import times
from batch_celery.model.params import Params
from batch_celery.model.text import redact
from batch_celery.pipelines.definition.plan import DependencySpec
from batch_celery.pipelines.rules import readiness, standing
from batch_celery.pipelines.rules.readiness import Readiness
from batch_celery.pipelines.rules.records import DependencyRecord, DependencyState, MemberRecord, MemberState
from batch_celery.pipelines.rules.run_state import RunState

_SETTLED = (DependencyState.FULFILLED, DependencyState.DROPPED)
_TROUBLED = (DependencyState.OPEN, DependencyState.FAILED, DependencyState.CANCELLED, DependencyState.BROKEN)
_SHOWN = 5
_JOB_WAITS = {"slot": "a free slot on a worker", "limit": "room under a limit", "sleep": "the end of a step's wait"}


@dataclass(frozen=True)
class Dependency:
    name: str
    state: DependencyState
    required: str | None
    """The path of the member of this pipeline that it is bound to."""
    external: bool
    execution_id: int | None
    """Of the external run that it is bound to."""
    declared_by: str
    """The path of the member itself, or of the ancestor that it is inherited from."""
    any: bool
    """One of the declarer's dependencies is enough."""
    ignored: bool
    description: str


@dataclass(frozen=True)
class MemberExecution:
    """A member as it stood when it was read. The pipeline itself is the member whose path is empty."""

    path: str
    name: str
    parent: str | None
    depth: int
    kind: str
    """job, pipeline or milestone."""
    job_name: str | None
    state: MemberState
    exit_state: str | None
    skipped: bool
    suspended: bool
    runs: int
    execution_id: int | None
    params: Params
    cancelled: int
    """How many of its descendants were cancelled."""
    error: str | None
    note: str | None
    dependencies: list[Dependency]
    waiting_for: list[str]
    status: str
    """How it and its descendants stand, in a word: WAITING, QUEUED, RUNNING, BLOCKED, ERROR, CANCELLED or an exit
    state."""
    needs_help: bool
    """It cannot go on without an operator."""
    failure: str | None
    """Why its job's latest execution failed, while the member is open."""


def every(run: RunState) -> list[MemberExecution]:
    """The pipeline itself and then its members, parents before children."""
    members = sorted(run.members.known.values(), key=lambda member: [*member.ancestor_ids, member.id])
    return [view(run, member) for member in members]


def view(run: RunState, member: MemberRecord) -> MemberExecution:
    cancelled = f"{member.children.cancelled} below it {'was' if member.children.cancelled == 1 else 'were'} cancelled."
    job = standing.job_of(run, member)
    return MemberExecution(
        path=member.path,
        name=member.name,
        parent=None if member.parent_id is None else run.members[member.parent_id].path,
        depth=len(member.ancestor_ids),
        kind=member.kind,
        job_name=member.definition if member.kind == "job" else None,
        state=member.state,
        exit_state=member.exit_state,
        skipped=member.skipped,
        suspended=not member.state.is_closed and run.is_suspended(member),
        runs=member.own.runs,
        execution_id=member.execution_id,
        params=Params(member.params.values),
        cancelled=member.children.cancelled,
        error=member.error,
        note=" ".join(filter(None, (member.note, cancelled if member.children.cancelled else None))) or None,
        dependencies=[_dependency(run, member, dependency) for dependency in _dependencies_of(run, member)],
        waiting_for=[*waiting_for(run, member), *([_JOB_WAITS[job.waits]] if job.waits else [])],
        status=standing.status(run, member),
        needs_help=standing.needs_help(member),
        failure=job.error,
    )


def waiting_for(run: RunState, member: MemberRecord) -> Iterator[str]:
    """What must happen before a member can go on, each phrased to follow "waits for"."""
    root = run.root
    if member.state.is_closed:
        return
    if member.cancelling:
        yield "its running jobs to end, and is then cancelled"
        return
    for holder in run.path_to(member):
        if holder.suspended == "subtree" or (holder is member and member.suspended):
            due = root.resumes_due.get(str(holder.id))
            yield (
                "a resume"
                + ("" if holder is member else f" of {holder.label}")
                + (f" at {times.show(due, run.zone)}" if due else "")
            )
    if due := root.reruns_due.get(str(member.id)):
        yield f"its rerun at {times.show(due, run.zone)}, having ended {standing.ended(run, member)}"
    if member.state is MemberState.ERROR:
        yield f"an operator. {member.error}"
    elif member.state is MemberState.FINISHED and member.own.state and member.profile.kind(member.own.state) != "final":
        remedy = "a rerun" if member.profile.kind(member.own.state) == "restartable" else "its state to be set"
        yield f"{remedy}, having ended {member.own.state}"
    elif not member.waits.passed:
        ignored = run.ignored_by(member)
        for group in readiness.groups_of(run, member):
            dependencies = [
                each for each in run.dependencies.find("member_id", group.declarer.id) if each.id not in ignored
            ]
            if readiness.decide([group]) is not Readiness.MET:
                left = [dependency for dependency in dependencies if dependency.state not in _SETTLED]
                texts = [_describe(run, n) for n in left if group.any or n.state is not DependencyState.OPTIONAL]
                suffix = "" if group.declarer is member else f" (through {group.declarer.label})"
                yield from (text + suffix for text in ([", or ".join(texts)] if group.any else texts))


def why_waiting(run: RunState) -> str:
    """What the first few members wait for, in a pipeline that has no job running."""
    members = list(run.subtree(run.root))
    stuck = [member for member in members if member.activities] or [
        member for member in members if not member.waits.passed
    ]
    told = [sentence for member in stuck[:_SHOWN] for sentence in islice(sentences(run, member), _SHOWN)]
    more = [f"So do {len(stuck) - _SHOWN} more members."] if len(stuck) > _SHOWN else []
    return " ".join([*told, *more])


def sentences(run: RunState, member: MemberRecord) -> Iterator[str]:
    execution = f" (execution {member.execution_id})" if member.execution_id and member.kind == "job" else ""
    return (f"{member.label}{execution} waits for {_with_stop(text)}" for text in waiting_for(run, member))


def _with_stop(text: str) -> str:
    return text if text.endswith("?") else f"{text.rstrip('.')}."


def wanted(spec: DependencySpec) -> str:
    """What a dependency asks of the required member."""
    states = " or ".join(
        state + " (with a condition)" * (f"state {state}" in spec["conditions"]) for state in spec["states"]
    )
    ways = {"all_reachable": "finish", "unreachable": "be skipped", "default": "end in a default state"}
    text = ways.get(spec["select"]) or (f"end {states}" if states else "finish or be skipped")
    text += " its own work" * (spec["wait"] == "job_final" and text == "finish")
    return text + " and pass a condition" * ("when" in spec["conditions"])


def _dependencies_of(run: RunState, member: MemberRecord) -> list[DependencyRecord]:
    return [dependency for each in run.path_to(member) for dependency in run.dependencies.find("member_id", each.id)]


def _dependency(run: RunState, member: MemberRecord, dependency: DependencyRecord) -> Dependency:
    declarer = run.members[dependency.member_id]
    required = None if dependency.required_id is None else run.members.known.get(dependency.required_id)
    return Dependency(
        name=run.spec(dependency)["name"],
        state=dependency.state,
        required=required.path if required else None,
        external=dependency.external,
        execution_id=dependency.found_execution_id,
        declared_by=declarer.path,
        any=run.plan[declarer.key]["any"],
        ignored=dependency.id in run.ignored_by(member),
        description=_describe(run, dependency),
    )


def _describe(run: RunState, dependency: DependencyRecord) -> str:
    spec, params = run.spec(dependency), run.members[dependency.member_id].params.values
    subject = dependency.found or dependency.target
    if dependency.found is None and dependency.external:
        values = dependency.same | {name: f"{params.get(name)!s:.200}" for name in spec["same"]}
        same = redact(", ".join(f"{name}={value}" for name, value in values.items()))
        subject = f"a run of {dependency.target}" + (f" with {same}" if same else "")
        subject += " that its condition selects" * ("where" in spec["conditions"])
    text = f"{subject} to {wanted(spec)}"
    if dependency.found is None and dependency.external and spec["within"] is not None:
        text += f", no more than {timedelta(seconds=spec['within'])} earlier"
    if dependency.found is None and dependency.external and (hint := run.unknown_names.get(dependency.target)):
        return f"{text}. {hint}"
    if dependency.state in _TROUBLED and dependency.reason:
        return f"{text}, but {dependency.reason}"
    if dependency.state is DependencyState.DEFERRED:
        none = "there is none yet" if dependency.external else "it has not been submitted yet"
        if dependency.external and "where" in spec["conditions"]:
            none = "none has ended yet"  # The condition is not asked about a run at its launch.
        return f"{text}; {run.too_old.get(dependency.id, none)}"
    return text
