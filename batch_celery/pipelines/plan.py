"""A pipeline's definition as JSON, which is all that the rules need apart from the conditions' code."""

from typing import Any, Literal, NotRequired, TypedDict, cast

from batch_celery.model.graph import Graph

STEP = "pipeline"
"""The name and the kind of a pipeline's one step. It waits for as long as the pipeline runs."""
EVALUATION = "evaluation"
"""The kind of the auxiliary units that read a pipeline's inbox and apply its rules."""
ROOT = ""
"""The key of the pipeline itself. Any other key is the member's path, without tags."""


class NeedSpec(TypedDict):
    name: str
    target: str
    select: str
    states: list[str]
    conditions: list[str]
    """Which of `when`, `where` and `state NAME` it has."""
    wait: str
    search: str
    unresolved: str
    same: list[str]
    implied: NotRequired[bool]
    """A run must share the identifying parameters that both jobs declare."""
    within: float | None
    profile: list[dict[str, Any]] | None


class TriggerSpec(TypedDict):
    child: str | None
    """The key of what it submits. None for a rerun."""
    at: str
    on: list[str]
    when: bool
    limit: int
    delay: float
    then: str | None


class MemberSpec(TypedDict):
    name: str
    definition: str
    kind: Literal["job", "pipeline", "milestone"]
    profile: list[dict[str, Any]] | None
    any: bool
    needs: list[NeedSpec]
    children: list[str]
    submits: list[str]
    triggers: list[TriggerSpec]
    ignore: list[str]
    translate: dict[str, str]
    new: bool
    shared: bool


Plan = dict[str, MemberSpec]


def plan_of(graph: Graph) -> Plan:
    """The plan in a job's graph. It is empty if the job is not a pipeline."""
    spec = graph["steps"].get(STEP, {})
    return cast(Plan, spec["details"]) if spec.get("kind") == STEP else {}


def member_keys(plan: Plan) -> set[str]:
    """What a worker lists to show that its version of the pipeline has these members."""
    return {f"{key} member {spec['definition']}" for key, spec in plan.items()}


def path_of(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def parent_of(key: str) -> str:
    return key.rpartition("/")[0]


def condition_key(key: str, number: int, trigger: TriggerSpec) -> tuple[str, ...]:
    """It says what the trigger does, so that a run from before a release is not given another trigger's condition."""
    return key, "trigger", str(number), str(trigger["child"]), *trigger["on"]


def external_names(plan: Plan) -> set[str]:
    return {need["target"] for spec in plan.values() for need in spec["needs"] if need["search"] != "internal"}


def children_of(plan: Plan, key: str) -> list[str]:
    """Every child that a member can have, also by a submission or a trigger."""
    spec = plan[key]
    keys = [*spec["children"], *spec["submits"]]
    keys += [each["child"] for each in spec["triggers"] if each["child"] and each["at"] != "final"]
    for child in keys:
        keys += [each["child"] for each in plan[child]["triggers"] if each["child"] and each["at"] == "final"]
    return keys


def subtree(plan: Plan, key: str) -> list[str]:
    """A member and the descendants that are made with it."""
    keys = [key]
    for each in keys:
        keys += plan[each]["children"]
    return keys
