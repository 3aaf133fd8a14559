"""The plan: a pipeline's definition as JSON. Apart from the user's functions, it is all that the rules need.

The keys of these TypedDicts are stored. Do not rename them.
"""

from typing import Any, Literal, NotRequired, TypedDict, cast, get_args

from batch_celery.model.graph import Graph
from batch_celery.model.stored import Format

STEP = "pipeline"
"""The name and the kind of a pipeline's one step. It waits for as long as the pipeline runs."""
EVALUATION = "evaluation"
"""The kind of the auxiliary units that read a pipeline's inbox and apply its rules."""
ROOT = ""
"""The key of the pipeline itself. Any other key is the member's path, without tags."""


Select = Literal["all_reachable", "final", "unreachable", "default"]
Wait = Literal["all_final", "job_final"]
Search = Literal["internal", "external", "both"]
Unresolved = Literal["error", "ignore", "suspend", "defer", "defer_ignore"]
Moment = Literal["ended", "before_final", "final"]
Kind = Literal["final", "restartable", "pending"]
MemberKind = Literal["job", "pipeline", "milestone"]

_FORMAT = Format("pipeline plan", version=2)
"""Version 1 was the bare plan. Version 2 has it under "members", so that no member's key clashes with the version."""


class StateSpec(TypedDict):
    name: str
    kind: Kind
    codes: list[str]
    unreachable: bool
    batch_default: bool
    dependency_default: bool


ProfileSpec = list[StateSpec] | None
"""None stands for the default profile."""


class DependencySpec(TypedDict):
    name: str
    target: str
    select: Select
    states: list[str]
    conditions: list[str]
    """Which of `when`, `where` and `state NAME` it has."""
    wait: Wait
    search: Search
    unresolved: Unresolved
    same: list[str]
    implied: NotRequired[bool]
    """The user gave no `same`, so a run must share the identifying parameters that both jobs declare."""
    within: float | None
    profile: ProfileSpec


class TriggerSpec(TypedDict):
    child: str | None
    """The key of what it submits. None for a rerun."""
    at: Moment
    on: list[str]
    when: bool
    limit: int
    delay: float
    then: str | None


class MemberSpec(TypedDict):
    name: str
    definition: str
    kind: MemberKind
    profile: ProfileSpec
    any: bool
    """One of its dependencies is enough."""
    needs: list[DependencySpec]
    children: list[str]
    submits: list[str]
    triggers: list[TriggerSpec]
    ignore: list[str]
    translate: dict[str, str]
    new: bool
    shared: bool


Plan = dict[str, MemberSpec]
"""The members by key, parents before children."""


def is_pipeline(graph: Graph) -> bool:
    return graph["steps"].get(STEP, {}).get("kind") == STEP


def dump_plan(plan: Plan) -> dict[str, Any]:
    """The `details` of a pipeline's step in its graph."""
    return _FORMAT.stamp({"members": plan})


def plan_of(graph: Graph) -> Plan:
    """The plan in a job's graph, or an empty one if the job is not a pipeline. Raises SchemaMismatch if unknown."""
    if not is_pipeline(graph):
        return {}
    stored = graph["steps"][STEP]["details"]
    plan = cast(Plan, stored if ROOT in stored else _FORMAT.open(stored)["members"])
    for member in plan.values():
        _check_tags(member)
    return plan


def _check_tags(member: MemberSpec) -> None:
    tags: list[tuple[str, object]] = [(member["kind"], MemberKind)]
    tags += [(trigger["at"], Moment) for trigger in member["triggers"]]
    states = list(member["profile"] or ())
    for each in member["needs"]:
        tags += [
            (each["select"], Select),
            (each["wait"], Wait),
            (each["search"], Search),
            (each["unresolved"], Unresolved),
        ]
        states += each["profile"] or ()
    for tag, literal in [*tags, *((state["kind"], Kind) for state in states)]:
        _FORMAT.choose(tag, dict.fromkeys(get_args(literal)))


def member_keys(plan: Plan) -> set[str]:
    """What a worker lists to show that its version of the pipeline has these members."""
    return {f"{key} member {spec['definition']}" for key, spec in plan.items()}


def path_of(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def parent_of(key: str) -> str:
    return key.rpartition("/")[0]


def condition_key(key: str, number: int, trigger: TriggerSpec) -> tuple[str, ...]:
    """The key under which a trigger's condition is found in the pipeline's code.

    It includes what the trigger does. A deploy may renumber the triggers, and an older run must not get the condition
    of another one.
    """
    return key, "trigger", str(number), str(trigger["child"]), *trigger["on"]


def external_names(plan: Plan) -> set[str]:
    """The jobs that the plan's dependencies may look for outside the pipeline."""
    return {
        dependency["target"]
        for spec in plan.values()
        for dependency in spec["needs"]
        if dependency["search"] != "internal"
    }


def children_of(plan: Plan, key: str) -> list[str]:
    """Every child that a member can have, also by a submission or a trigger."""
    spec = plan[key]
    keys = [*spec["children"], *spec["submits"]]
    keys += [each["child"] for each in spec["triggers"] if each["child"] and each["at"] != "final"]
    for child in keys:
        keys += [each["child"] for each in plan[child]["triggers"] if each["child"] and each["at"] == "final"]
    return keys


def subtree(plan: Plan, key: str) -> list[str]:
    """The keys of a member and of its static descendants, which are made together with it."""
    keys = [key]
    for each in keys:
        keys += plan[each]["children"]
    return keys
