"""Gives each item its key, refuses two items with one key, and finds what earlier claims have done for it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from enum import Enum, auto
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

from sqlalchemy.exc import IntegrityError

from batch_celery.engine import calls as stored_calls
from batch_celery.engine.calls import State, StoredCall
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.errors import NotStorable, StepError
from batch_celery.model import codec
from batch_celery.model.for_each import ForEach
from batch_celery.model.item_protocols import Reader
from batch_celery.model.raising import add_note
from batch_celery.runtime.chunk.adapters import IterableReader
from batch_celery.runtime.chunk.calls.call import Call
from batch_celery.runtime.chunk.identity import digest, mark, own_id
from batch_celery.runtime.claim import ClaimedUnit

_PLAIN = (str, bytes, int, float, Decimal, date, UUID, PurePath)


class By(Enum):
    """What an item is known by, if the step has no `key`."""

    ROW_KEY = auto()
    ID = auto()
    CONTENT = auto()
    POSITION = auto()


class _Named(NamedTuple):
    call: Call
    by: By
    value: object
    """What its key was made from."""


class Naming:
    """`save` commits the claim's open transaction."""

    def __init__(self, claim: ClaimedUnit, step: ForEach, reader: Reader[Any], save: Callable[[], None]) -> None:
        self._claim, self._step, self._reader, self._save = claim, step, reader, save
        self._resume = step.resume if isinstance(reader, IterableReader) else None
        self._open: dict[str, tuple[str, str]] = {}
        """By key, the identity and the place of each item that this claim has read and not yet committed."""
        self._open_equals: Counter[str] = Counter()
        with claim.reads.read() as connection:
            rows = stored_calls.unwritten(connection, claim.unit)
        returned = (Call.without_item(row) for row in rows if row.state == State.RETURNED)
        self._returned = {call.key: call for call in sorted(returned, key=lambda call: call.position)}
        """The finished calls of earlier claims whose items have not come again yet, in the order of the input."""
        self._reserved = {row.item_key for row in rows if row.state == State.OPEN}
        """The same for their open calls."""
        self._keys_used = {row.item: row.item_key for row in rows}
        """By identity. A row keeps the key that a service may have seen, even if `key=` now gives another."""
        self._shift = 0
        """How far the last finished call's item had moved in the input when it came again."""

    def name(self, calls: Sequence[Call]) -> None:
        """Name the items that the reader has delivered since its last checkpoint."""
        unit = self._claim.unit
        named = [self._identify(call, index) for index, call in enumerate(calls)]
        counted = [each.call for each in named if self._counts_equals(each.by)]
        with self._claim.reads.read() as connection:
            done = stored_calls.count_done(connection, unit, {call.identity for call in counted})
            for call in counted:
                self._open_equals[call.identity] += 1
                call.key = digest([call.identity, done.get(call.identity, 0) + self._open_equals[call.identity]])
            found = stored_calls.find(connection, unit, [call.key for call in calls])
        for each in named:
            self._check(each, found.get(each.call.key))
        self._check_unchanged(named, found)
        self._reserved.difference_update(found)
        if unit.is_partition:
            self._reserve([each for each in named if self._is_to_reserve(each) and each.call.key not in found])

    def left_behind(self) -> list[Call]:
        """At the end of the input: the finished calls whose items have not come again, as a paid invoice would not."""
        calls, self._returned = list(self._returned.values()), {}
        self._open |= {call.key: (call.identity, call.place) for call in calls}
        if self._reserved:  # Their items may have moved to other partitions.
            self._transact(partial(stored_calls.release, unit=self._claim.unit, keys=list(self._reserved)))
        return calls

    def note_committed(self, calls: Sequence[Call]) -> None:
        for call in calls:
            # With resume="start", only this tells an equal item from one that an earlier claim has committed.
            if call.state != State.DONE and self._resume != "start":
                del self._open[call.key]
        self._open_equals -= Counter(call.identity for call in calls)

    def _counts_equals(self, by: By) -> bool:
        """Whether equal items are told apart by their order. With resume="start", that differs between claims."""
        return by is By.CONTENT and self._step.key is None and self._resume != "start"

    def _goes_by_place(self, by: By) -> bool:
        """Whether the key depends on the item's partition and on its place there."""
        return self._counts_equals(by) or (by is By.POSITION and self._step.key is None)

    def _is_to_reserve(self, named: _Named) -> bool:
        return named.call.state == State.OPEN and not self._goes_by_place(named.by)

    def _reserve(self, named: Sequence[_Named]) -> None:
        """Partitions that read a table for each tenant meet the same ids in the same moment. Only one may call."""
        unit = self._claim.unit
        rows = [StoredCall(each.call.key, unit.partition_name, each.call.identity, State.OPEN) for each in named]
        while rows:
            try:
                self._transact(partial(stored_calls.reserve, unit=unit, rows=rows))
                return
            except IntegrityError:
                with self._claim.reads.read() as connection:
                    found = stored_calls.find(connection, unit, [row.item_key for row in rows])
            for each in named:
                self._check_partition(each, found.get(each.call.key))

    def _transact(self, work: Callable[[RepositoryTransaction], None]) -> None:
        if self._claim.transaction.has_begun:  # On SQLite it may have the only write lock.
            self._save()
        self._claim.worker.repository.transact(work)

    def _identify(self, call: Call, index: int) -> _Named:
        item, partition = call.item, self._claim.unit.partition_name
        if (value := self._reader.key_of(index)) is not None:
            by, call.identity = By.ROW_KEY, _digest(value)
        elif (value := own_id(item)) is not None:
            by, call.identity = By.ID, _digest(value)
        elif self._resume == "count" and not isinstance(item, _PLAIN):
            by, value, call.identity = By.POSITION, call.position, digest(mark(item))
        else:
            by, value = By.CONTENT, item
            content = (call.origin and call.origin.record) or item
            call.identity = digest([partition, content] if self._counts_equals(by) else content)
        if self._step.key is not None:
            value = self._own_key(call)
            call.key = _digest(value)
        else:
            self._check_plan(by)
            call.key = digest([partition, "position", value]) if by is By.POSITION else call.identity
        if by is By.ROW_KEY:
            call.key = self._keys_used.get(call.identity, call.key)
        return _Named(call, by, value)

    def _own_key(self, call: Call) -> object:
        assert self._step.key is not None
        try:
            value = self._step.key(call.item)
        except Exception as error:
            add_note(error, f"While making the key of the item{call.place}.")
            raise
        if value is None or value == "" or not _is_plain(value):
            raise StepError(
                f"The key of step {self._step.name!r} gave {value!r:.80} for the item{call.place}. It must give what "
                "names that item in every process: a text, a number, a date, a UUID or a tuple of those."
            )
        return value

    def _check_plan(self, by: By) -> None:
        """A completed step that runs again makes a new plan, in which an item may be in another partition."""
        claim = self._claim
        goes_by_partition = claim.unit.is_partition and self._goes_by_place(by)
        if goes_by_partition and claim.job.steps[self._step.name].allow_start_if_complete:
            raise StepError(
                f"The items of step {self._step.name!r} have no `id`, so they are known by their place in a "
                "partition. With allow_start_if_complete, that can change on a restart. Give the step a key=."
            )

    def _check(self, named: _Named, row: StoredCall | None) -> None:
        call, by, unit = named.call, named.by, self._claim.unit
        if call.key in self._open:
            identity, place = self._open[call.key]
            # The step has moved this row ahead of its reader.
            if by is By.ROW_KEY and identity == call.identity:
                call.state = State.DONE
                return
            self._refuse(named, f"the item{place}")
        self._check_partition(named, row)
        if row is not None:
            if not self._is_same_item(named, row):
                self._refuse(named, "an earlier item")
            call.restore(row, unit, time.monotonic())
        if call.state != State.DONE or self._resume == "start":
            self._open[call.key] = (call.identity, call.place)

    def _check_partition(self, named: _Named, row: StoredCall | None) -> None:
        if row is not None and row.partition_name != self._claim.unit.partition_name:
            self._refuse(named, f"an item of partition {row.partition_name!r}")

    def _check_unchanged(self, named: Sequence[_Named], found: Mapping[str, StoredCall]) -> None:
        """An item that is known by its content gets another key when it is edited, and would be called again."""
        came = {each.call.key: self._returned.pop(each.call.key, None) for each in named}
        for call, by, _ in named:
            if (earlier := came[call.key]) is not None:
                self._shift = call.position - earlier.position
            missing = next(iter(self._returned.values()), None)
            is_new = self._counts_equals(by) and call.key not in found
            if is_new and missing is not None and missing.position + self._shift <= call.position:
                raise StepError(
                    f"Step {self._step.name!r} has made the call for the item at position {missing.position}, but now "
                    f"finds other content{call.place}. Its items have no `id`, so an edited one would be called again "
                    "under another key. Put the input back as it was, apart from items whose call failed, and restart. "
                    "If the items change by themselves, the step needs a key= from its first run on."
                )

    def _is_same_item(self, named: _Named, row: StoredCall) -> bool:
        is_equal = row.item == named.call.identity
        if row.state == State.DONE:
            return is_equal and (named.by is By.ROW_KEY or self._resume == "start")
        if row.state == State.OPEN and row.data is None:  # The key was only reserved.
            return True
        # Where the user's key is all that names an item, its fields may have been mended since.
        return is_equal or (self._step.key is not None and named.by in (By.CONTENT, By.POSITION))

    def _refuse(self, named: _Named, other: str) -> NoReturn:
        what = "position" if named.by is By.POSITION and self._step.key is None else "key"
        raise StepError(
            f"In step {self._step.name!r}, the item{named.call.place} has the same {what} as {other}: "
            f"{named.value!r:.80}. A service would take its call for a repeat, so it was not made. Remove the "
            "duplicate, or give the step a key= that differs for each item. Then restart."
        )


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(each is None or _is_plain(each) for each in value)
    return isinstance(value, (*_PLAIN, Enum))


def _digest(value: object) -> str:
    """Equal values have one digest, whatever their type or time zone. So `key=` may name the id without changing it."""
    if isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    try:
        return digest(codec.canonical({"key": value}))
    except NotStorable:
        return digest(value)
