"""`Limit`: how many executions may run at once, across the cluster."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, Protocol

from batch_celery.errors import DefinitionError, InvalidParameters
from batch_celery.model import codec
from batch_celery.model.graph import Graph, LimitSpec
from batch_celery.model.limits import check_name
from batch_celery.model.text import suggest


@dataclass(frozen=True, init=False, repr=False)
class Limit:
    """At most `size` executions run at once. The others wait in the order of their launches, and hold no slot.

    With `per`, which names one parameter or several, each value is counted by itself. With `name`, all the jobs that
    have a limit of that name are counted together.
    """

    size: int
    per: tuple[str, ...]
    name: str | None

    def __init__(self, size: int, *, per: str | Sequence[str] = (), name: str | None = None) -> None:
        if not isinstance(size, int) or isinstance(size, bool) or not 0 < size < 2**31:
            raise DefinitionError(f"The size of a Limit must be a whole number from 1, but is {size!r}.")
        names = [per] if isinstance(per, str) else per or ()
        if not isinstance(names, list | tuple) or not all(isinstance(each, str) and each for each in names):
            raise DefinitionError(
                f"The per= of a Limit takes the name of a parameter, or a list of names, but is {per!r:.80}. "
                "To limit calls in a period of time, use Rate."
            )
        if name is not None:
            check_name(name, "The name of a Limit")
        self.__dict__.update(size=size, per=tuple(sorted(set(names))), name=name)

    def __repr__(self) -> str:
        per = self.per[0] if len(self.per) == 1 else list(self.per)
        return f"Limit({self.size}{f', per={per!r}' if per else ''}{f', name={self.name!r}' if self.name else ''})"

    def dump(self) -> LimitSpec:
        return {"size": self.size, "per": list(self.per), "name": self.name}

    def scope(self, job_name: str, params: Mapping[str, Any]) -> str:
        """A key for the executions that are counted together with this one. It does not depend on the size."""
        owner = {"name": self.name} if self.name else {"job": job_name}
        text = codec.canonical(owner | {"values": {name: params.get(name) for name in self.per}})
        return hashlib.sha256(text.encode()).hexdigest()


def limits_of(graph: Graph) -> list[Limit]:
    return [Limit(spec["size"], per=spec["per"], name=spec["name"]) for spec in graph.get("limits", ())]


def check_params(job_name: str, graph: Graph, params: Collection[str]) -> None:
    """Refuse a launch that lacks a parameter to count by. A job without a model cannot be checked any earlier."""
    for limit in limits_of(graph):
        if missing := [name for name in limit.per if name not in params]:
            raise InvalidParameters(
                f"Job {job_name!r} has {limit!r}, but the launch gave no parameter {missing[0]!r}."
                f"{suggest(missing[0], params)} Give it, or correct the limit."
            )


def check_limits(job_name: str, limits: object, params: Collection[str] | None) -> tuple[Limit, ...]:
    """Check one job's `limits=`. `params` is None if the job does not declare its parameters."""
    given = [limits] if isinstance(limits, Limit) else limits
    if not isinstance(given, list | tuple) or not all(isinstance(each, Limit) for each in given):
        raise DefinitionError(f"Job {job_name!r}: limits= takes a list such as [Limit(3)], but got {limits!r:.80}.")
    seen: dict[object, Limit] = {}
    for limit in given:
        if params is not None and (unknown := [name for name in limit.per if name not in params]):
            raise DefinitionError(
                f"Job {job_name!r} has {limit!r}, but no parameter {unknown[0]!r}.{suggest(unknown[0], params)} "
                f"It takes: {', '.join(params) or 'no parameters'}."
            )
        if (key := limit.name or limit.per) in seen:
            raise DefinitionError(f"Job {job_name!r} has both {seen[key]!r} and {limit!r}. Keep one.")
        seen[key] = limit
    return tuple(given)


class Limited(Protocol):
    """What the checks below need of a job."""

    name: str
    limits: tuple[Limit, ...]

    def children(self) -> Iterable[Limited]: ...


def check_together(job: Limited, others: Iterable[Limited]) -> None:
    """Refuse a new job whose limits do not fit those of the jobs that are defined already."""
    if job.limits:
        limited = [other for other in others if other.limits]
        _check_names(job, limited)
        _check_nesting([*limited, job])


def _check_names(job: Limited, others: Sequence[Limited]) -> None:
    named = {limit.name: limit for limit in job.limits if limit.name}
    for other in others:
        for limit in other.limits:
            if limit.name and named.get(limit.name, limit) != limit:
                raise DefinitionError(
                    f"Job {job.name!r} has {named[limit.name]!r}, but job {other.name!r} has {limit!r}. "
                    "Keep one Limit in a variable and give it to both, or rename one."
                )


def _check_nesting(jobs: Sequence[Limited]) -> None:
    """A job keeps its permits while it waits for its children. So no chain of such waits may lead back to a limit."""
    waits: dict[str, dict[str, str]] = {}
    for job in jobs:
        for child in _descendants(job, set()):
            for held in _names(job):
                for needed in _names(child):
                    why = f"{job.name!r} holds the limit {held!r} while it waits for {child.name!r}"
                    waits.setdefault(held, {})[needed] = f"{why}, which needs {needed!r}"
    try:
        TopologicalSorter(waits).prepare()
    except CycleError as error:
        cycle = error.args[1]
        reasons = "; ".join(waits[held][needed] for needed, held in pairwise(cycle))
        raise DefinitionError(
            f"Job {jobs[-1].name!r} could wait for ever: {reasons}. "
            "Put the limit on the outer job or on the inner ones, but not on both."
        ) from None


def _names(job: Limited) -> list[str]:
    return [limit.name for limit in job.limits if limit.name]


def _descendants(job: Limited, seen: set[str]) -> Iterator[Limited]:
    for child in job.children():
        if child.name not in seen:
            seen.add(child.name)
            yield child
            yield from _descendants(child, seen)
