"""Gives a partition those items of the whole input whose keys have its number."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any, cast

from batch_celery.errors import InputError, StepError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BadRecord, Origin, Reader, StoredPartition, is_ours
from batch_celery.model.keys import CheckingWrites, Group, ItemKey, Querying, Rereading, back_at, partition_number
from batch_celery.model.params import Params
from batch_celery.model.policies import Skip
from batch_celery.runtime.keyed.wrappers import Lookahead, Wrapper, innermost

_MOST_PASSED = 10_000
"""How many items the inner reader may give between two of its checkpoints. It keeps their origins until then."""


class Share:
    """`stored` is what `plans.share_of` gives. `key` is that of the step's `by=`, if it has one."""

    def __init__(self, stored: Mapping[str, Any], key: ItemKey | None, step: str) -> None:
        self.number: int = stored["number"]
        self.start = stored["start"]
        # The plan's fields win, because items have already been dealt out by them.
        self._key = ItemKey(stored["fields"], f"step {step!r}") if stored["fields"] else key
        self._step, self._was_function = step, not stored["fields"]
        self._number_of: Callable[[object], int] = partial(partition_number, count=stored["of"])
        self._cached_number_of = lru_cache(4096, typed=True)(self._number_of)

    def has(self, item: object) -> bool:
        key = self._key_of(item)
        return (self._cached_number_of if type(key) in (str, int) else self._number_of)(key) == self.number

    def among(self, items: Iterable[Any]) -> Iterator[Any]:
        iterator = iter(items)
        try:
            yield from filter(self.has, iterator)
        finally:
            getattr(iterator, "close", bool)()

    def check_still_has(self, item: object) -> None:
        if not self.has(item):
            raise InputError(
                f"The key of a row has changed to {self._key_of(item)!r:.80} while step {self._step!r} worked on it, "
                "so it could be read twice, by two partitions. Give by= a key that the job leaves alone, or make the "
                "reader leave out the rows that are done."
            )

    def _key_of(self, item: object) -> object:
        if self._key is None and isinstance(item, Group):
            return item.key
        if self._key is None or (self._was_function and self._key.function is None):
            raise InputError(
                f"Step {self._step!r} has dealt its items out by a function. Restore its by= and restart. Or undo "
                "what the job has written, and launch with --new, which repeats the whole job."
            )
        if not isinstance(item, Group):
            return self._key.of(item)
        first, *others = map(self._key.of, item)
        for other in others:
            if other != first:
                raise StepError(
                    f"The group {item.key!r:.80} has items with {self._key.show(first)} and {self._key.show(other)}, "
                    f"which step {self._step!r} must send to their own partitions. Partition by the group's key."
                )
        return first


class ShareReader(Wrapper, CheckingWrites):
    """Its checkpoint is that of the inner reader, which sees a `ctx` with no partition."""

    def __init__(self, reader: Reader[Any], share: Share, skip: Skip | None) -> None:
        super().__init__(reader if is_ours(type(reader)) else Lookahead(reader))
        self._share = share
        # The first partition skips and counts all bad records. One that is not skipped must stop every partition, so
        # that none goes on with later items of its key.
        self._skipped_elsewhere = skip.errors if skip is not None and share.number else ()

    def replan(self, ctx: StepContext, partitions: Sequence[StoredPartition]) -> Mapping[str, Any]:
        return super().replan(_without_partition(ctx), partitions)

    def open(self, ctx: StepContext, checkpoint: object) -> None:
        self._origins: list[Origin | None] = []
        """Those of the chunk's first items, which the inner reader has forgotten."""
        self._keys: list[object] = []
        self._indexes: list[int] = []
        """For each later item of the chunk, its index among the items of the inner reader."""
        self._passed = 0
        start = copy.deepcopy(self._share.start) if checkpoint is None else checkpoint
        self.reader.open(_without_partition(ctx), start)

    def read_into(self, items: list[Any], limit: int) -> None:
        until = len(items) + limit
        while (wanted := until - len(items)) > 0:
            found: list[Any] = []
            try:
                self.reader.read_into(found, wanted)
            except BadRecord as error:
                if not isinstance(error, self._skipped_elsewhere):
                    raise
            else:
                if len(found) < wanted:
                    return
            finally:
                own = [index for index, item in enumerate(found) if self._share.has(item)]
                items += [found[index] for index in own]
                self._indexes += [self._passed + index for index in own]
                self._passed += len(found)
            self._free_memory()

    def set_aside(self) -> AbstractContextManager[None]:
        state = {"_origins": self._origins, "_keys": self._keys, "_indexes": self._indexes, "_passed": self._passed}
        self._origins, self._keys, self._indexes, self._passed = [], [], [], 0
        return back_at(self, cast(CheckingWrites, self.reader).set_aside(), **state)

    def checkpoint(self) -> object:
        # This runs after the chunk's writes and before its commit. If the check fails, the writes are rolled back.
        if self._indexes and isinstance(self.reader, Rereading):
            for item in self.reader.read_again(self._indexes):
                self._share.check_still_has(item)
        self._origins, self._keys, self._indexes, self._passed = [], [], [], 0
        return self.reader.checkpoint()

    def locate(self, index: int) -> Origin | None:
        if index < len(self._origins):
            return self._origins[index]
        return self.reader.locate(self._indexes[index - len(self._origins)])

    def key_of(self, index: int) -> object:
        if index < len(self._keys):
            return self._keys[index]
        return self.reader.key_of(self._indexes[index - len(self._keys)])

    def _free_memory(self) -> None:
        # At its checkpoint, a reader of SQL checks what the step has done to its items. It has done nothing yet.
        if self._passed > _MOST_PASSED and not (self._indexes and isinstance(innermost(self), Querying)):
            self._origins += map(self.reader.locate, self._indexes)
            self._keys += map(self.reader.key_of, self._indexes)
            self._indexes, self._passed = [], 0
            self.reader.checkpoint()


def _without_partition(ctx: StepContext) -> StepContext:
    whole = copy.copy(ctx)
    whole.partition_name, whole.partition = None, Params({})
    return whole
