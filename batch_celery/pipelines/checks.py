"""Who waits for whom in a plan, however it is launched or nested: cycles, and dependencies that can never be met."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from batch_celery.pipelines.compiler import Compiler
from batch_celery.pipelines.growth import by_name, nearest
from batch_celery.pipelines.ledger import Node
from batch_celery.pipelines.plan import ROOT, NeedSpec, Plan, parent_of, subtree

# The two moments of a member that others can wait for.
_OWN, _ALL = "job_final", "all_final"


def check(compiler: Compiler) -> None:
    try:
        TopologicalSorter(_waits(compiler)).prepare()
    except CycleError as error:
        cycle = [repr(key or compiler.name) for key, _ in groupby(key for key, _ in reversed(error.args[1]))]
        compiler.refuse(ROOT, f"has a cycle: {' waits for '.join(cycle)}. Remove one of those dependencies")


def let_first_run_go(compiler: Compiler) -> None:
    """Where each run waits for the one before, the first has none to wait for, and no later one could end before it."""
    plan, waits = compiler.plan, _waits(compiler) if compiler.open_ended else {}
    for key, need in compiler.open_ended:
        pending = [(each, need["wait"]) for each in subtree(plan, ROOT) if plan[each]["definition"] == need["target"]]
        awaited = set(pending)
        for moment in pending:
            pending += set(waits[moment]) - awaited
            awaited.update(waits[moment])
        if any((each, _OWN) in awaited for each in subtree(plan, key)):
            need["unresolved"] = "ignore"


def _waits(compiler: Compiler) -> dict[tuple[str, str], list[tuple[str, str]]]:
    """For each moment of each member, the moments in the pipeline that it waits for."""
    plan, nodes = compiler.plan, _one_of_each(compiler.plan)
    called = by_name(nodes.values())
    waits: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    holding: dict[str, list[tuple[str, tuple[str, str]]]] = {}
    for key, node in nodes.items():
        parent = None if key == ROOT else parent_of(key)
        inherited = [] if parent is None else holding[parent]
        holding[key] = [(name, moment) for name, moment in inherited if name not in plan[key]["ignore"]]
        for need in (each for each in plan[key]["needs"] if each["search"] != "external"):
            candidates = called.get(need["target"], [])
            found = nearest(node, candidates)
            if not found and need["search"] == "internal" and any(node.id in (e.id, *e.line) for e in candidates):
                compiler.refuse(key, f"requires {need['target']!r}, which is itself or inside it, and so waits for it")
            for required in found:
                if need["wait"] == _OWN and required.kind != "job":
                    compiler.refuse(key, f'waits for "job_final" of {required.label!r}, which is not a job')
            # An ambiguous one is for the launch to refuse.
            holding[key] += [(need["name"], (found[0].key, need["wait"]))] if len(found) == 1 else []
        waits[key, _OWN] += [moment for _, moment in holding[key]]
        waits[key, _ALL].append((key, _OWN))
        if parent is not None:
            waits[parent, _ALL].append((key, _ALL))
    return waits


def edges(plan: Plan) -> Iterator[tuple[str, NeedSpec, list[str]]]:
    """Each dependency, between the key of its member and the keys of those in the pipeline that it can mean."""
    nodes = _one_of_each(plan)
    called = by_name(nodes.values())
    for key, node in nodes.items():
        for need in plan[key]["needs"]:
            found = [] if need["search"] == "external" else nearest(node, called.get(need["target"], []))
            yield key, need, [each.key for each in found]


def _one_of_each(plan: Plan) -> dict[str, Node]:
    """The tree as it would be if every dynamic child were submitted once. A plan has parents before children."""
    nodes: dict[str, Node] = {}
    for key, spec in plan.items():
        parent = None if key == ROOT else nodes[parent_of(key)]
        nodes[key] = Node(
            len(nodes),
            parent.id if parent else None,
            spec["name"],
            spec["definition"],
            key,
            datetime.min.replace(tzinfo=UTC),
            key=key,
            kind=spec["kind"],
            line=[*parent.line, parent.id] if parent else [],
            states=spec["profile"],
        )
    return nodes
