"""Whether partitions may run side by side. Two that can upsert the same row run in order, so that the last row wins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from batch_celery.errors import StepError
from batch_celery.model import codec
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BatchReader, Reader, Writer
from batch_celery.model.partitions import Partitioned, PlannedPartition
from batch_celery.model.steps import Chunk
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.keyed import plans


def decide(step: Partitioned, plan: list[PlannedPartition], ctx: StepContext) -> tuple[bool, list[PlannedPartition]]:
    """Whether the partitions must run in order, and the plan to store.

    If they may run in parallel, their checkpoints name the key fields that the processor must not change.
    """
    chunk, ordered, watched = step.step, bool(step.ordered), []
    if step.ordered is None and plan and isinstance(chunk, Chunk) and isinstance(chunk.writer, Writer):
        keys = [{name.casefold() for name in key} for key in chunk.writer.upsert_keys(ctx)]
        disjoint = _disjoint_fields(chunk, plan[0], ctx) if keys else []
        found = [next((list(each) for each in disjoint if {n.casefold() for n in each} <= key), []) for key in keys]
        ordered = not all(found)
        watched = found if chunk.changes_items and not ordered else []
    return ordered, [_with_disjoint_keys(partition, watched) for partition in plan]


def keeping_keys(processor: Callable[[Any], Any], keys: Sequence[Sequence[str]], step: str) -> Callable[[Any], Any]:
    """Wrap a processor so that changing a key fails the step. Only the reader's keys are known to be disjoint."""
    names = sorted({name for key in keys for name in key})

    def process(item: Any) -> Any:
        before = [_field(item, name) for name in names]
        result = processor(item)
        for name, value in zip(names, before, strict=True):
            if result is not None and (made := _field(result, name)) != value and str(made) != str(value):
                raise StepError(
                    f"The processor of step {step!r} changed {name!r} from {value!r:.80} to {made!r:.80}. The upsert "
                    "goes by that field, so two partitions may now write one row, and the older value could win. Give "
                    "Partitioned ordered=True to run them in order, or ordered=False if they never share a key."
                )
        return result

    return process


def _disjoint_fields(step: Chunk, partition: PlannedPartition, ctx: StepContext) -> Sequence[Sequence[str]]:
    # A function that makes the reader may need ctx.partition, and may make another one for each partition.
    if not isinstance(step.reader, Reader):
        return []
    # What a processor does to the keys of a whole batch is not checked.
    if isinstance(step.reader, BatchReader) and step.processor is not None:
        return []
    values = codec.loads(partition.values)
    share = plans.share_of(values)
    keys = [key for key in (step.reader.partition_keys(ctx, values) if share is None else [share["disjoint"]]) if key]
    if not (keys and isinstance(step.writer, Writer) and (loose := step.writer.key_collations(ctx))):
        return keys
    # Two texts that differ in the source may be equal under the target's collation.
    kept_together = step.reader.key_collations(ctx, values) if share is None else {}
    own = {name.casefold(): collation for name, collation in kept_together.items()}
    merged = {name.casefold() for name, collation in loose if own.get(name.casefold()) != collation}
    return [key for key in keys if merged.isdisjoint(map(str.casefold, key))]


def _with_disjoint_keys(partition: PlannedPartition, keys: list[list[str]]) -> PlannedPartition:
    if partition.checkpoint is None and not keys:
        return partition
    return partition._replace(checkpoint=replace(Checkpoint.load(partition.checkpoint), disjoint_keys=keys).dump())


def _field(item: object, name: str) -> object:
    if not isinstance(item, Mapping):
        return getattr(item, name, None)
    if name in item:
        return item[name]
    return next((value for key, value in item.items() if str(key).casefold() == name.casefold()), None)
