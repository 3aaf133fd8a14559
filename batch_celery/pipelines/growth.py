"""Adding members to a run, and binding each dependency to the nearest member that it can mean."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from batch_celery.errors import LaunchRefused
from batch_celery.model.text import suggest
from batch_celery.pipelines.calls import Calls
from batch_celery.pipelines.ledger import DependencyState, Ledger, Need, Node, count
from batch_celery.pipelines.plan import NeedSpec, Plan, path_of

_UNBOUND = {
    "ignore": DependencyState.DROPPED,
    "suspend": DependencyState.DROPPED,
    "defer": DependencyState.DEFERRED,
    "defer_ignore": DependencyState.OPTIONAL,
}


class UnresolvedDependency(LaunchRefused):
    """A dependency matches no member of the pipeline, or several that are equally near."""


@dataclass
class Growth:
    nodes: list[Node]
    bound: list[Need]
    """The dependencies, new or old, that now have another required member."""


def by_name(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """A dependency may name a member, or the job or pipeline that the member runs."""
    found: dict[str, list[Node]] = {}
    for node in nodes:
        for name in dict.fromkeys((node.name, node.definition)):
            found.setdefault(name, []).append(node)
    return found


def nearest(dependent: Node, candidates: Iterable[Node]) -> list[Node]:
    """The candidates in the smallest subtree around `dependent` that has any. Depth inside it breaks no ties."""
    others = [each for each in candidates if each is not dependent and dependent.id not in each.line]
    others = [each for each in others if not each.replaced]
    for ancestor in reversed(dependent.line):
        itself = [each for each in others if each.id == ancestor]
        if found := itself or [each for each in others if ancestor in each.line]:
            return found
    return []


def resolve(plan: Plan, node: Node, spec: NeedSpec, candidates: Iterable[Node], *, strict: bool) -> Node | None:
    """The member that a dependency means. With `strict`, one that may not stay unresolved must find a member."""
    found = [] if spec["search"] == "external" else nearest(node, candidates)
    if len(found) > 1:
        raise UnresolvedDependency(
            f"{node.label!r} requires {spec['target']!r}, which is ambiguous: {found[0].label!r} and "
            f"{found[1].label!r} are equally near. Give them names of their own, or require their parent."
        )
    if strict and not found and spec["search"] == "internal" and spec["unresolved"] == "error":
        raise UnresolvedDependency(
            f"{node.label!r} requires {spec['target']!r}, which is not in the pipeline."
            f"{suggest(spec['target'], (each['name'] for each in plan.values()))} Add it, use External if it "
            'is launched elsewhere, or say unresolved="defer" if it is submitted later.'
        )
    return found[0] if found else None


def grow(
    plan: Plan,
    ledger: Ledger,
    calls: Calls,
    now: datetime,
    parent: Node | None,
    key: str,
    path: str,
    params: Mapping[str, Any],
) -> Growth:
    """Add a member with its static descendants. All or nothing: whatever can raise comes before the first change."""
    nodes = sprout(plan, calls, now, parent, key, path, params, 0 if parent is None else ledger.root.member_count)
    new = by_name(nodes)

    def called(spec: NeedSpec) -> list[Node]:
        return [*ledger.called(spec["target"]), *new.get(spec["target"], ())]

    fresh = [
        (node, position, resolve(plan, node, spec, called(spec), strict=True))
        for node in nodes
        for position, spec in enumerate(plan[node.key]["needs"])
    ]
    rebound = []
    for need in [need for name in new for need in ledger.needs.find("target", name)]:
        node = ledger.nodes[need.member_id]
        spec = plan[node.key]["needs"][need.position]
        if spec["search"] != "external" and not node.passed and not node.state.is_closed:
            required = resolve(plan, node, spec, called(spec), strict=False)
            if required is not None and required.id != need.required_id:
                rebound.append((need, required))

    attach(ledger, parent, nodes)
    bound = [add_need(plan, ledger, *each) for each in fresh]
    for need, required in rebound:
        _bind(ledger, need, required)
    for node in nodes:
        ignore_by_name(plan, ledger, node)
    return Growth(nodes, [need for need in bound if need.required_id is not None] + [need for need, _ in rebound])


def sprout(
    plan: Plan,
    calls: Calls,
    now: datetime,
    parent: Node | None,
    key: str,
    path: str,
    params: Mapping[str, Any],
    first_id: int,
) -> list[Node]:
    """Make a member and its static descendants, parents first. `params` override what the member would inherit."""
    nodes: list[Node] = []
    pending = [(parent, key, path)]
    for above, own_key, own_path in pending:
        spec, given = plan[own_key], {} if nodes else dict(params)
        node = Node(
            first_id + len(nodes),
            above.id if above else None,
            spec["name"],
            spec["definition"],
            own_path,
            now,
            key=own_key,
            kind=spec["kind"],
            line=[*above.line, above.id] if above else [],
            params=calls.params(own_key, above.params | given) | given if above else given,
            given=given if above else {},
            states=spec["profile"],
            children=len(spec["children"]),
            open_children=len(spec["children"]),
        )
        nodes.append(node)
        pending += [(node, child, path_of(own_path, plan[child]["name"])) for child in spec["children"]]
    return nodes


def attach(ledger: Ledger, parent: Node | None, nodes: list[Node]) -> None:
    for node in nodes:
        ledger.nodes.track(node)
    ledger.root.member_count += len(nodes)
    if parent is not None:
        parent.children += 1
        parent.open_children += 1


def add_need(
    plan: Plan, ledger: Ledger, node: Node, position: int, required: Node | None, need_id: int | None = None
) -> Need:
    spec = plan[node.key]["needs"][position]
    need = Need(ledger.root.need_count if need_id is None else need_id, node.id, spec["target"], position=position)
    need.external = required is None and spec["search"] != "internal"
    ledger.root.need_count += need_id is None
    ledger.needs.track(need)
    ledger.enlist(need)
    if need.external:
        return need
    if required is not None:
        _bind(ledger, need, required)
    else:
        ledger.mark(need, _UNBOUND[spec["unresolved"]], "it is not in the pipeline")
        if spec["unresolved"] == "suspend" and not node.state.is_closed:
            node.suspended, node.note = "subtree", f"It was suspended because there is no {need.target!r}."
    return need


def _bind(ledger: Ledger, need: Need, required: Node) -> None:
    if need.external:
        node = ledger.nodes[need.member_id]
        node.externals.remove(need.id)
        need.external = False
        count(node.tally, need.state, 1)
    need.required_id, need.found, need.found_execution_id = required.id, required.label, None
    need.found_pipeline_id = need.found_member_id = None
    ledger.mark(need, DependencyState.OPEN)


def ignore_by_name(plan: Plan, ledger: Ledger, node: Node) -> None:
    for need_id in ignored_by_name(plan, ledger, node):
        node.subtree_ignores.append(need_id)
        ledger.nodes[ledger.needs[need_id].member_id].waivers += 1


def ignored_by_name(plan: Plan, ledger: Ledger, node: Node) -> list[int]:
    """The inherited dependencies that a member's definition frees it of."""
    ignored = plan[node.key]["ignore"]
    return [
        need.id
        for ancestor in (ledger.lineage(node)[:-1] if ignored else ())
        for need in ledger.needs.find("member_id", ancestor.id)
        if plan[ancestor.key]["needs"][need.position]["name"] in ignored
    ]
