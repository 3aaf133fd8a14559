"""What the launch of a pipeline does with its plan, before a worker has opened the execution."""

from typing import Any

from batch_celery.engine import definitions
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.pipelines.plan import Plan, plan_of
from batch_celery.pipelines.store import member_rows, tables, watching
from batch_celery.pipelines.store.member_rows import Row
from batch_celery.pipelines.store.tables import watches

_WITHOUT_PROFILE = {"COMPLETED": "final", "SKIPPED": "final"}


def announce(tx: RepositoryTransaction, pipeline_id: int, plan: Plan) -> None:
    """Let other pipelines know which members are coming, so that they do not take an older run for the latest."""
    names = {spec["definition"] for key, spec in plan.items() if key}
    if names and (new := sorted(names.difference(member_rows.announced(tx.connection, pipeline_id)))):
        mark = {"instance_id": watching.COMING, "pipeline_id": pipeline_id}
        tx.connection.execute(watches.insert(), [mark | {"name": name} for name in new])


def misfit(tx: RepositoryTransaction, pipeline_id: int, earlier: Graph, graph: Graph) -> str | None:
    """Why a restart cannot go on with the members of `graph`, and what to do about it."""
    new = plan_of(graph)
    if bool(plan_of(earlier)) != bool(new):
        was = "was a job, and is now a pipeline" if new else "was a pipeline, and is now a job"
        return f"it {was}, so its finished work would be repeated. Put it back until this instance has completed."
    definition_id = member_rows.definition_id(tx.connection, pipeline_id) if new else None
    if definition_id is None:
        return None
    old = plan_of(definitions.load(tx.repository, tx.connection, definition_id))
    if old == new:
        return None
    kept = survivors(old, new)
    added = [key for key, spec in new.items() if key not in kept and spec["kind"] == "job"]
    for row in member_rows.find(tx.connection, tables.members, pipeline_id):
        member = {**codec.loads(row["details"]), **row}
        key = member.get("key", "")
        if row["state"] == member_rows.CANCELLED:
            continue
        places = [key] if key in kept else [each for each in added if _can_move(old, key, new, each)]
        # A child that was submitted stands for work, even before it has started.
        has_work = old[key]["kind"] == "job" and (row["instance_id"] is not None or not _is_static(old, key))
        if has_work and added and not places:
            return _perhaps_renamed(row, added)
        for place in places:
            if problem := _lost_state(member, old[key]["profile"], new[place]["profile"]):
                return problem
    return None


def survivors(old: Plan, new: Plan) -> set[str]:
    """The keys that stand for the same member in both plans. A plan has parents before children."""
    kept = {""}
    for key in (each for each in old if each and each in new):
        parent = key.rpartition("/")[0]
        alike = all(old[key][part] == new[key][part] for part in ("definition", "kind"))
        if parent in kept and alike and (key in old[parent]["children"]) == (key in new[parent]["children"]):
            kept.add(key)
    return kept


def _is_static(plan: Plan, key: str) -> bool:
    parent = key.rpartition("/")[0]
    return not key or (key in plan[parent]["children"] and _is_static(plan, parent))


def _can_move(old: Plan, key: str, new: Plan, place: str) -> bool:
    """Whether a new member can carry on a removed one's work. The children that a step submitted cannot follow."""
    is_static = _is_static(old, key) and _is_static(new, place)
    return old[key]["definition"] == new[place]["definition"] and is_static and not old[key]["submits"]


def _perhaps_renamed(row: Row, added: list[str]) -> str:
    return (
        f"its member {row['path']!r} has begun its work, but the pipeline no longer has it, and has gained "
        f"{', '.join(map(repr, added[:5]))}. If that is the same work under another name, it would be done twice: put "
        f"the old name back until this instance has completed. If it is other work, keep {row['path']!r} as well until "
        "then. It is not run again once it has finished, and can be cancelled otherwise."
    )


def _lost_state(member: Row, was: Any, profile: Any) -> str | None:
    """Dependents would misjudge a member whose exit state means something else in its new profile, or nothing."""
    before, after = (_WITHOUT_PROFILE if p is None else {s["name"]: s["kind"] for s in p} for p in (was, profile))
    state = member.get("own_state") or (member["exit_state"] if member["closed_at"] else None)
    if was == profile or state is None or state in member.get("warnings", ()):
        return None
    kind = before.get(state, "restartable" if was is None and state in ("FAILED", "STOPPED") else "final")
    if kind == "restartable" or after.get(state) == kind:
        return None
    return (
        f"its member {member['path']!r} has ended {state}, which is not a {kind} state of its new profile. Keep that "
        "state in the profile until this instance has completed."
    )
