"""Adding members to a run, and binding each dependency to the nearest member that it can mean."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from batch_celery.errors import LaunchRefused
from batch_celery.model.text import suggest
from batch_celery.pipelines.ledger import DependencyState, Ledger, Need, Node, count
from batch_celery.pipelines.plan import NeedSpec, Plan, path_of
from batch_celery.pipelines.world import World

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


def grow(
    plan: Plan, ledger: Ledger, world: World, parent: Node | None, key: str, path: str, params: Mapping[str, Any]
) -> Growth:
    """Add a member with its static descendants. All or nothing: whatever can raise comes before the first change."""
    nodes = sprout(plan, world, parent, key, path, params, 0 if parent is None else ledger.root.member_count)
    new = by_name(nodes)

    def resolve(node: Node, spec: NeedSpec) -> Node | None:
        found = nearest(node, [*ledger.called(spec["target"]), *new.get(spec["target"], ())])
        if len(found) > 1:
            raise UnresolvedDependency(
                f"{node.label!r} requires {spec['target']!r}, which is ambiguous: {found[0].label!r} and "
                f"{found[1].label!r} are equally near. Give them names of their own, or require their parent."
            )
        return found[0] if found else None

    fresh = []
    for node in nodes:
        for position, spec in enumerate(plan[node.key]["needs"]):
            required = None if spec["search"] == "external" else resolve(node, spec)
            if required is None and spec["search"] == "internal" and spec["unresolved"] == "error":
                raise UnresolvedDependency(
                    f"{node.label!r} requires {spec['target']!r}, which is not in the pipeline."
                    f"{suggest(spec['target'], (each['name'] for each in plan.values()))} Add it, use External if it "
                    'is launched elsewhere, or say unresolved="defer" if it is submitted later.'
                )
            fresh.append((node, position, required))
    rebound = []
    for need in [need for name in new for need in ledger.needs.find("target", name)]:
        node = ledger.nodes[need.member_id]
        spec = plan[node.key]["needs"][need.position]
        if spec["search"] != "external" and not node.passed and not node.state.is_closed:
            required = resolve(node, spec)
            if required is not None and required.id != need.required_id:
                rebound.append((need, required))

    _attach(ledger, parent, nodes)
    bound = [_add_need(plan, ledger, *each) for each in fresh]
    for need, required in rebound:
        _bind(ledger, need, required)
    for node in nodes:
        _ignore_by_name(plan, ledger, node)
    return Growth(nodes, [need for need in bound if need.required_id is not None] + [need for need, _ in rebound])


def sprout(
    plan: Plan, world: World, parent: Node | None, key: str, path: str, params: Mapping[str, Any], first_id: int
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
            world.now,
            key=own_key,
            kind=spec["kind"],
            line=[*above.line, above.id] if above else [],
            params=world.params(own_key, above.params | given) | given if above else given,
            given=given if above else {},
            states=spec["profile"],
            children=len(spec["children"]),
            open_children=len(spec["children"]),
        )
        nodes.append(node)
        pending += [(node, child, path_of(own_path, plan[child]["name"])) for child in spec["children"]]
    return nodes


def _attach(ledger: Ledger, parent: Node | None, nodes: list[Node]) -> None:
    for node in nodes:
        ledger.nodes.track(node)
    ledger.root.member_count += len(nodes)
    if parent is not None:
        parent.children += 1
        parent.open_children += 1


def _add_need(plan: Plan, ledger: Ledger, node: Node, position: int, required: Node | None) -> Need:
    spec = plan[node.key]["needs"][position]
    need = Need(ledger.root.need_count, node.id, spec["target"], position=position)
    ledger.root.need_count += 1
    ledger.needs.track(need)
    if required is None and spec["search"] != "internal":
        need.external = True
        node.externals.append(need.id)
        return need
    count(node.tally, need.state, 1)
    if required is not None:
        _bind(ledger, need, required)
    else:
        ledger.mark(need, _UNBOUND[spec["unresolved"]], "it is not in the pipeline")
        if spec["unresolved"] == "suspend":
            node.suspended, node.note = "subtree", f"It was suspended because there is no {need.target!r}."
    return need


def _bind(ledger: Ledger, need: Need, required: Node) -> None:
    if need.external:
        node = ledger.nodes[need.member_id]
        node.externals.remove(need.id)
        need.external = False
        count(node.tally, need.state, 1)
    need.required_id, need.found, need.found_execution_id = required.id, required.label, None
    ledger.mark(need, DependencyState.OPEN)


def _ignore_by_name(plan: Plan, ledger: Ledger, node: Node) -> None:
    if ignored := plan[node.key]["ignore"]:
        for ancestor in ledger.lineage(node)[:-1]:
            for need in ledger.needs.find("member_id", ancestor.id):
                if plan[ancestor.key]["needs"][need.position]["name"] in ignored:
                    node.subtree_ignores.append(need.id)
                    ancestor.waivers += 1
