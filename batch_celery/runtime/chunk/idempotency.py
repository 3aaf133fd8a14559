"""`ctx.idempotency_key` in a processor or a writer. A repeated call has the same key, and other items never get it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from batch_celery.errors import StepError
from batch_celery.model.item_protocols import Reader, is_ours
from batch_celery.model.steps import Chunk
from batch_celery.runtime.chunk.adapters import IterableReader
from batch_celery.runtime.chunk.fault_policy import Phase, ReadAgain
from batch_celery.runtime.chunk.identity import digest, mark, own_id
from batch_celery.runtime.claim import ClaimedUnit


class OneItemACall(BaseException):
    """A call with several items asked for the key. It gets none: it is undone, and repeated for one item at a time."""


class Keys:
    """The keys of one claim. An index counts the items that the reader has delivered in the open chunk."""

    def __init__(self, claim: ClaimedUnit, step: Chunk, reader: Reader[Any]) -> None:
        self.claim, self.step, self.reader = claim, step, reader
        self.resume = step.resume if isinstance(reader, IterableReader) else None
        self.may_split = not step.all_or_nothing and (step.skip is not None or self.resume != "count")
        """A call with several items could be repeated with only some of them, and so under another key."""
        self.one_item_a_call: set[Phase] = set()
        self.open_calls: list[str] = []
        """The keys that the writer has been given in the open chunk for several items at once."""
        self.was_asked = self.has_committed_many = False
        self._positions: dict[tuple[Phase, str], int] = {}
        self._raised: BaseException | None = None

    def start_chunk(self, item_at: Callable[[int], object], *, may_end_early: bool) -> None:
        self._item_at, self._may_end_early = item_at, may_end_early
        self._first = self.claim.checkpoint.consumed + 1
        self._names: dict[tuple[Phase, int], str] = {}
        self._repeats: Counter[tuple[Phase, str]] = Counter()
        self._must_repeat = list(self.claim.checkpoint.open_calls)
        """The keys of an earlier execution's `open_calls`. The writer must repeat those calls before any other."""
        self._last: str | None = None
        self.open_calls, self.was_asked = list(self._must_repeat), False

    def close(self) -> None:
        """Let go of the last chunk. A claim is part of a cycle, which would keep the items until a full collection."""
        self._item_at = lambda index: None

    def name(self, phase: Phase, indexes: Sequence[int]) -> str:
        """The part of the key that follows the step's, for a call with these items."""
        checkpoint, self.was_asked = self.claim.checkpoint, True
        if checkpoint.has_position_keys:
            checkpoint.pinned = True
            return self.claim.key_suffix
        if len(indexes) == 1:
            key = f"{phase[0]}{self._name_one(phase, indexes[0])}"
        else:
            key = f"{phase[0]}{self._name_many(indexes)}"
        if phase == "write" and self._must_repeat and key not in self._must_repeat and not self.step.all_or_nothing:
            self._refuse_other_items()
        if self.may_split and key not in self._must_repeat:
            self.one_item_a_call.add(phase)
            if len(indexes) > 1:
                self._raise(OneItemACall())
        if len(indexes) > 1:
            self._pin()
        if phase == "write" and len(indexes) > 1 and key not in self.open_calls:
            self.open_calls.append(key)
        self._last = key
        return key

    def call_returned(self) -> None:
        """If `name` raised in this call, raise that again. User code may have swallowed it, as a thread pool does."""
        if (raised := self.call_failed()) is not None:
            raise raised
        if self._last in self._must_repeat:
            self._must_repeat.remove(self._last)

    def call_failed(self) -> BaseException | None:
        """What `name` raised in this call, which user code may have turned into another error."""
        raised, self._raised = self._raised, None
        return raised

    def _name_one(self, phase: Phase, index: int) -> str:
        if self.resume == "count":
            return str(self._first + index)
        if (name := self._names.get((phase, index))) is None:
            item = self._item_at(index)
            if self.resume == "start":
                name = self._name_unique(phase, index, item)
            elif row_key := self._row_key(index):
                name = digest(row_key)
            else:
                self._pin()
                # Equal records are told apart by their order within the chunk.
                same = (phase, digest(self._identity(index)))
                self._repeats[same] += 1
                name = f"{self._first}-{same[1]}-{self._repeats[same]}"
            self._names[phase, index] = name
        return name

    def _name_many(self, indexes: Sequence[int]) -> str:
        if self.resume == "count":
            return f"{self._first + indexes[0]}-{self._first + indexes[-1]}-{digest(list(indexes))}"
        if self.resume == "start":
            return digest(sorted(self._name_one("write", index) for index in indexes))
        return f"{self._first}-{digest(list(map(self._identity, indexes)))}"

    def _name_unique(self, phase: Phase, index: int, item: object) -> str:
        """With resume="start", an item's position differs between claims. So its name comes from its id or content."""
        found = own_id(item)
        name, position = digest(item if found is None else found), self._first + index
        if (other := self._positions.setdefault((phase, name), position)) != position:
            raise StepError(
                f"Step {self.step.name!r} read the same {'item' if found is None else 'id'} at positions {other} and "
                f"{position}: {item if found is None else found!r:.80}. With resume='start', ctx.idempotency_key is "
                "made from an item's id, so the two would share a key. Give each item an `id` of its own."
            )
        return name

    def _row_key(self, index: int) -> str | None:
        """`SqlReader` names a row by a key that it has found to be unique."""
        is_built_in = is_ours(type(self.reader)) and not self.reader.calls_user_code  # It may wrap a user's reader.
        origin = self.reader.locate(index) if is_built_in else None
        return origin.source if origin is not None and origin.line is None else None

    def _identity(self, index: int) -> object:
        """What identifies an item even after the user has corrected the input.

        An id stays the same when its record is edited. A line number would change when an earlier line is deleted.
        """
        item, origin = self._item_at(index), self.reader.locate(index)
        record = origin and (origin.record or (origin.source if origin.line is None else None))
        return self._row_key(index) or own_id(item) or [mark(item), record]

    def _pin(self) -> None:
        """The key depends on the chunk's bounds, so a repeat of this chunk must have the same ones."""
        if self._may_end_early:
            reason = "it uses ctx.idempotency_key, so its chunks must end where a repeat would end them"
            self._raise(ReadAgain(reason, pinned=True, size=1))
        self.claim.checkpoint.pinned = True

    def _raise(self, signal: BaseException) -> NoReturn:
        self._raised = signal
        raise signal

    def _refuse_other_items(self) -> NoReturn:
        raise StepError(
            f"Step {self.step.name!r} failed in a write of several items, from position {self._first}, under one "
            "ctx.idempotency_key. It would now write them apart or with others, under other keys, so a service "
            "that has handled some of them would do so again. If a call of the writer has its effect for all items "
            "or for none, give the step all_or_nothing=True. Otherwise have the writer itself pass over the item that "
            "fails, and the processor give the same items as before. Then restart."
        )
