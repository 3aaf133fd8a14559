"""Works out which members of a plan wait for which, and refuses cycles and dependencies that can never be met."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from batch_celery.pipelines.definition.compiler import Compiler
from batch_celery.pipelines.definition.plan import ROOT, DependencySpec, Plan, parent_of, subtree
from batch_celery.pipelines.definition.resolution import by_name, nearest

# The two moments of a member that others can wait for.
_JOB_FINAL, _ALL_FINAL = "job_final", "all_final"


@dataclass(eq=False)
class _Place:
    id: int
    key: str
    name: str
    definition: str
    ancestor_ids: list[int]
    replaced: bool = False


def check(compiler: Compiler) -> None:
    try:
        TopologicalSorter(_waits(compiler)).prepare()
    except CycleError as error:
        cycle = [repr(key or compiler.name) for key, _ in groupby(key for key, _ in reversed(error.args[1]))]
        compiler.refuse(ROOT, f"has a cycle: {' waits for '.join(cycle)}. Remove one of those dependencies")


def allow_first_run(compiler: Compiler) -> None:
    """Let the very first run go ahead in a pipeline where each run waits for the one before it.

    The first run has none to wait for. Waiting for one to appear would never end, since every later run waits for it.
    """
    plan, waits = compiler.plan, _waits(compiler) if compiler.open_ended else {}
    for key, dependency in compiler.open_ended:
        pending: list[tuple[str, str]] = [
            (each, dependency["wait"])
            for each in subtree(plan, ROOT)
            if plan[each]["definition"] == dependency["target"]
        ]
        awaited = set(pending)
        for moment in pending:
            pending += set(waits[moment]) - awaited
            awaited.update(waits[moment])
        if any((each, _JOB_FINAL) in awaited for each in subtree(plan, key)):
            dependency["unresolved"] = "ignore"


def _waits(compiler: Compiler) -> dict[tuple[str, str], list[tuple[str, str]]]:
    """For each moment of each member, the moments in the pipeline that it waits for."""
    plan, members = compiler.plan, _one_of_each(compiler.plan)
    called = by_name(members.values())
    waits: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    held_by: dict[str, list[tuple[str, tuple[str, str]]]] = {}
    for key, member in members.items():
        parent = None if key == ROOT else parent_of(key)
        inherited = [] if parent is None else held_by[parent]
        held_by[key] = [(name, moment) for name, moment in inherited if name not in plan[key]["ignore"]]
        for dependency in (each for each in plan[key]["needs"] if each["search"] != "external"):
            candidates = called.get(dependency["target"], [])
            found = nearest(member, candidates)
            if (
                not found
                and dependency["search"] == "internal"
                and any(member.id in (e.id, *e.ancestor_ids) for e in candidates)
            ):
                compiler.refuse(
                    key, f"requires {dependency['target']!r}, which is itself or inside it, and so waits for it"
                )
            for required in found:
                if dependency["wait"] == _JOB_FINAL and plan[required.key]["kind"] != "job":
                    label = required.key or required.name
                    compiler.refuse(key, f'waits for "job_final" of {label!r}, which is not a job')
            # An ambiguous dependency is left out here. The launch refuses it.
            held_by[key] += [(dependency["name"], (found[0].key, dependency["wait"]))] if len(found) == 1 else []
        waits[key, _JOB_FINAL] += [moment for _, moment in held_by[key]]
        waits[key, _ALL_FINAL].append((key, _JOB_FINAL))
        if parent is not None:
            waits[parent, _ALL_FINAL].append((key, _ALL_FINAL))
    return waits


def edges(plan: Plan) -> Iterator[tuple[str, DependencySpec, list[str]]]:
    """Each dependency as (its member's key, the dependency, the keys of the members that it can mean)."""
    members = _one_of_each(plan)
    called = by_name(members.values())
    for key, member in members.items():
        for dependency in plan[key]["needs"]:
            found = [] if dependency["search"] == "external" else nearest(member, called.get(dependency["target"], []))
            yield key, dependency, [each.key for each in found]


def _one_of_each(plan: Plan) -> dict[str, _Place]:
    """The tree as it would be if every dynamic child were submitted once."""
    places: dict[str, _Place] = {}
    for key, spec in plan.items():
        parent = None if key == ROOT else places[parent_of(key)]
        ancestor_ids = [*parent.ancestor_ids, parent.id] if parent else []
        places[key] = _Place(len(places), key, spec["name"], spec["definition"], ancestor_ids)
    return places
