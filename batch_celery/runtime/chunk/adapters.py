"""Wraps plain iterables as readers, and plain functions as writers."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import islice
from typing import Any

from batch_celery.errors import DefinitionError, InputError, StepError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Reader, Writer
from batch_celery.model.partitions import Partitioned
from batch_celery.model.steps import Chunk
from batch_celery.model.waits import refuse_wait
from batch_celery.runtime.chunk.identity import mark
from batch_celery.runtime.chunk.passed_items import FieldSums
from batch_celery.runtime.context import claim_of
from batch_celery.runtime.keyed import plans
from batch_celery.runtime.keyed.shares import Share, ShareReader


def make_reader(step: Chunk, ctx: StepContext) -> Reader[Any]:
    source = make_source(step, ctx)
    outer = claim_of(ctx).job.steps.get(step.name)
    if (key := outer.key if isinstance(outer, Partitioned) else None) is not None:
        plans.check_partition(key, ctx)
    if (stored := plans.share_of(ctx.partition)) is not None:
        share = Share(stored, key, step.name)
        source = ShareReader(source, share, step.skip) if isinstance(source, Reader) else share.among(source)
    return source if isinstance(source, Reader) else IterableReader(source, counts=step.resume == "count")


def make_source(step: Chunk, ctx: StepContext) -> Reader[Any] | Iterable[Any]:
    """The step's whole input: a copy of its reader, or its iterable."""
    source = step.reader if isinstance(step.reader, Reader) else step.reader(ctx)
    if isinstance(source, Reader):
        return copy.copy(source)
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise DefinitionError(
            f"The reader of step {step.name!r} must give a Reader or an iterable of items, but gave {source!r:.80}."
        )
    step.check_resume()
    if step.resume == "count" and isinstance(source, set | frozenset):
        raise DefinitionError(
            f"The reader of step {step.name!r} gave a set, whose order differs between processes, so resume='count' "
            "would lose some items and repeat others. Use sorted()."
        )
    return source


class IterableReader(Reader[Any]):
    def __init__(self, items: Iterable[Any], *, counts: bool) -> None:
        self.items, self.counts = items, counts

    def open(self, ctx: StepContext, checkpoint: list[Any] | None) -> None:
        self.iterator = iter(self.items)
        self.length = len(self.items) if isinstance(self.items, Sized) else None
        self.position: int = checkpoint[0] if checkpoint and self.counts else 0
        # Version 0.1.0 stored the mark of the last item in place of the sums.
        saved = checkpoint[1] if checkpoint and self.counts else None
        sums, last = (saved, None) if isinstance(saved, dict) else (None, saved)
        self.passed = FieldSums()
        found, item, are_same = self.passed.replay(islice(self.iterator, self.position), sums)
        if found < self.position:
            problem = f"only {found:,}"
        elif not are_same or (last is not None and mark(item) not in (None, last)):
            problem = "other items in their place, so going on would lose or repeat items"
        else:
            return
        raise InputError(
            f"Step {ctx.step_name!r} had committed {self.position:,} items, but its reader now gives {problem}. With "
            "resume='count' it must give the same items in the same order every time, so use ORDER BY or sorted(). If "
            "the step changes the items, give each an `id`. If the reader gives only what is left, use resume='start'."
        )

    def read_into(self, items: list[Any], limit: int) -> None:
        before = len(items)
        items.extend(islice(self.iterator, limit))
        self.position += len(items) - before
        if self.counts:
            self.passed.add(items[before:])

    def checkpoint(self) -> list[Any]:
        return [self.position, self.passed.sums.copy() or None]

    def progress(self) -> float | None:
        return min(1.0, self.position / self.length) if self.length else None

    def close(self) -> None:
        if close := getattr(getattr(self, "iterator", None), "close", None):
            close()


class FunctionWriter(Writer[Any]):
    calls_user_code = True

    def __init__(self, function: Callable[[Any, StepContext], object]) -> None:
        self.function = function

    def open(self, ctx: StepContext, checkpoint: object) -> None:
        self.ctx = ctx

    def write(self, items: Sequence[Any]) -> None:
        # A copy, so that a function that sorts or empties its list affects neither the counts nor a retry.
        result = self.function(items.copy() if isinstance(items, list) else items, self.ctx)
        refuse_wait(result, "writer", self.ctx.step_name)
        if inspect.iscoroutine(result) or inspect.isgenerator(result) or isinstance(result, map):
            getattr(result, "close", bool)()
            raise StepError(
                f"The writer of step {self.ctx.step_name!r} returned a {type(result).__name__}, which nothing would "
                "run. Write the items in a loop, and call async code with asyncio.run()."
            )
