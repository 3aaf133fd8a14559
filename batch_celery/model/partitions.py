"""Partitioned steps, their plans, and where their partitions run."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple, TypeAlias

from batch_celery.errors import DefinitionError, NotStorable, StepError
from batch_celery.model import codec, limits
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Writer, is_ours
from batch_celery.model.keys import By, ItemKey
from batch_celery.model.listeners import HOOKS, JOB_HOOKS, hooks
from batch_celery.model.nodes import Node
from batch_celery.model.policies import check_count
from batch_celery.model.settings import BROKER
from batch_celery.model.step_executions import StepExecution
from batch_celery.model.step_keys import step_key
from batch_celery.model.steps import Chunk, Step, Tasklet

Partitioner: TypeAlias = "Callable[[StepContext, int], Mapping[str, Mapping[str, Any] | Partition]]"
Placement: TypeAlias = "Callable[[Sequence[Node]], Iterator[Node]]"
"""Yields a node for each partition. It is given the live nodes that can run the step, and there is at least one."""


@dataclass(frozen=True)
class Partition:
    """One partition's values. `transferable` overrides the step's option for this partition."""

    values: Mapping[str, Any] = field(default_factory=dict)
    transferable: bool | None = None


@dataclass(frozen=True, repr=False)
class Partitioned(Step):
    """Runs `step` once for each partition, in parallel. Options that are not given here are those of `step`.

    With no `partitioner` the step's reader splits its own input. `aggregate(ctx, partitions)` runs once all have
    completed; it may write `ctx.state` and `ctx.job_state`, and return the step's exit code.
    """

    kind = "partitioned"

    step: Tasklet | Chunk
    partitioner: Partitioner | None = None
    grid_size: int | None = None
    placement: Placement | None = None
    aggregate: Callable[[StepContext, Sequence[StepExecution]], str | None] | None = None
    ordered: bool | None = None
    """Whether partitions run one after another. By default they do if two of them may upsert the same row."""
    by: By | None = field(default=None, kw_only=True)
    """A field, several, or a function of the item. All items of such a key go to one partition, in input order."""
    max_parallel: int | None = None
    """At most this many partitions have begun and not ended, at any time."""

    @property
    def key(self) -> ItemKey | None:
        return None if self.by is None else ItemKey(self.by, f"step {self.name!r}")

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def merges(self) -> bool:
        """Whether the writer joins the partitions' output at the end."""
        return isinstance(self.step, Chunk) and isinstance(self.step.writer, Writer) and self.step.writer.merges

    def __post_init__(self) -> None:
        if not isinstance(self.step, Tasklet | Chunk):
            raise DefinitionError(f"Partitioned takes a Tasklet or a Chunk, but got {self.step!r}.")
        for option in _INHERITED:
            if getattr(self, option) is None or (getattr(self, option) is False and option != "transferable"):
                object.__setattr__(self, option, getattr(self.step, option))
        super().__post_init__()
        check_count(self.grid_size, f"The grid_size of step {self.name!r}")
        check_count(self.max_parallel, f"The max_parallel of step {self.name!r}")
        if self.key is not None and isinstance(self.step, Tasklet):
            raise DefinitionError(f"Step {self.name!r} has no items for by= to deal out. Give it a partitioner=.")
        if self.key is not None and self.partitioner is not None:
            raise DefinitionError(f"Step {self.name!r} can be split in only one way. Give either by= or a partitioner.")
        if self.partitioner is None and isinstance(self.step, Tasklet):
            raise DefinitionError(f"Step {self.name!r} has no reader to split its input. Give it a partitioner=.")
        for option, *takes in (
            ("partitioner", "ctx", "grid_size"),
            ("placement", "nodes"),
            ("aggregate", "ctx", "partitions"),
        ):
            if (function := getattr(self, option)) is not None:
                self._check_function(option, function, *takes)
        if self.placement is not None and self.handler == BROKER:
            raise DefinitionError(
                f"Step {self.name!r} has a placement, but a broker decides for itself where messages go. "
                "Leave out handler='broker'."
            )

    def unit_keys(self) -> list[str]:
        return [*super().unit_keys(), step_key(self.name, self.step.kind, "")]

    def _late_options(self) -> dict[str, Any]:
        return self.step._late_options()


_INHERITED = (
    "transferable",
    "start_limit",
    "allow_start_if_complete",
    "database",
    "handler",
    "queue",
    "priority",
    "time_limit",
    "soft_time_limit",
)


def is_transferable(step: Step, job_listeners: Sequence[object], *, partition: bool = False) -> bool:
    """Whether another worker may take over. By default only if no user code runs, so that no effect can repeat."""
    if step.transferable is not None:
        return step.transferable
    inner = step.step if isinstance(step, Partitioned) else step
    listeners = [*step.listeners, *inner.listeners, *job_listeners]
    if any(hooks(listeners, hook) for hook in HOOKS if hook not in JOB_HOOKS):
        return False
    if isinstance(step, Partitioned) and not partition:
        own = (step.partitioner, step.placement, step.aggregate)
        if not all(each is None or is_ours(each) for each in own):
            return False
    return isinstance(inner, Chunk) and inner.is_built_in


class PlannedPartition(NamedTuple):
    name: str
    values: str
    transferable: bool
    checkpoint: str | None = None
    progress: float | None = None


def check_plan(step: Partitioned, plan: object, *, transferable: bool) -> list[PlannedPartition]:
    """Encode what a partitioner returned, refusing the whole of it if any part cannot be stored."""
    what = f"The partitioner of step {step.name!r}"
    if not isinstance(plan, Mapping):
        raise StepError(f"{what} must return {{name: {{key: value}}}}, but returned {plan!r:.80}.")
    if len(plan) > limits.PLAN_PARTITIONS:
        raise NotStorable(
            f"{what} made {len(plan):,} partitions, and the limit is {limits.PLAN_PARTITIONS:,}. Make each one larger."
        )
    planned, size = [], 0
    for name, value in plan.items():
        limits.check_name(name, f"A partition name of step {step.name!r}", StepError)
        partition = value if isinstance(value, Partition) else Partition(value)
        if not isinstance(partition.values, Mapping):
            raise StepError(f"{what} must give a dict for each partition, but {name!r} has {partition.values!r:.80}.")
        values = codec.dumps(partition.values, f"partition {name!r}", limits.PARTITION_BYTES)
        size += len(values)
        if size > limits.PLAN_BYTES:
            raise NotStorable(
                f"{what} made a plan of more than {limits.PLAN_BYTES:,} bytes. Give each partition the bounds of its "
                "data, not the data."
            )
        own = partition.transferable
        planned.append(PlannedPartition(name, values, transferable if own is None else own))
    return planned


def round_robin(nodes: Sequence[Node]) -> Iterator[Node]:
    """A placement: deal the partitions out evenly, starting with the least busy node."""
    return cycle(_least_busy_first(nodes))


def fixed_nodes(count: int) -> Placement:
    """A placement: deal the partitions out to only the `count` least busy nodes."""
    check_count(count, "The count of fixed_nodes")
    return lambda nodes: cycle(_least_busy_first(nodes)[:count])


def least_loaded(nodes: Sequence[Node]) -> Iterator[Node]:
    """A placement: give each partition to the node that would then have the least work for each of its slots."""
    heap = [((node.load + 1) / node.slots, node.id, node.load + 1, node) for node in nodes]
    heapq.heapify(heap)
    while True:
        _, _, load, node = heap[0]
        yield node
        heapq.heapreplace(heap, ((load + 1) / node.slots, node.id, load + 1, node))


def _least_busy_first(nodes: Sequence[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: (node.load / node.slots, node.id))
