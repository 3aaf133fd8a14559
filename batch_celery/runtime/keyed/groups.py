"""`Grouped`: the items of one key as one item."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from typing import Any, cast

from batch_celery.errors import DefinitionError, InputError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BadRecord, BatchReader, Origin, Reader, StoredPartition, is_ours
from batch_celery.model.keys import (
    By,
    CheckingWrites,
    Group,
    ItemKey,
    Peeking,
    Querying,
    Rereading,
    Unreadable,
    back_at,
    key_digest,
)
from batch_celery.runtime.keyed import plans
from batch_celery.runtime.keyed.runs import UNKNOWN, check_runs, key_of, move_past
from batch_celery.runtime.keyed.wrappers import Lookahead, Wrapper

_OWN = "grouped"


@dataclass
class _OpenGroup:
    key: object = UNKNOWN
    items: list[Any] = field(default_factory=list)
    members: list[int | BadRecord] = field(default_factory=list)
    """For each record, its error or else its index among the items of the inner reader."""
    ends_in_doubt: bool = False
    """Its last record has no readable key, and so may belong to the next group instead."""


class Grouped(Wrapper, plans.Grouping, CheckingWrites, Rereading):
    """Gives the items of one key as one item, a `Group`. No chunk, restart or partition cuts a group.

    `by` is a field's name, a list of names, or a function of the item. A reader of SQL is ordered by those fields.
    Any other input must have each key's items in a row, which is checked before the first group is given.
    A group with a bad record is itself a `BadRecord`.
    """

    def __init__(self, reader: Reader[Any], by: By) -> None:
        if not isinstance(reader, Reader) or isinstance(reader, BatchReader):
            raise DefinitionError(
                f"Grouped needs a Reader of single items, such as CsvReader, not a {type(reader).__name__}. For a "
                "function of ctx that gives a reader, write reader=lambda ctx: Grouped(..., by=...). For a plain "
                "iterable, use sorted() and itertools.groupby()."
            )
        super().__init__(reader)
        self.key = ItemKey(by, "Grouped")

    def partitions(self, ctx: StepContext, grid_size: int) -> Mapping[str, Mapping[str, Any]]:
        return plans.plan(self, None, ctx, grid_size)

    def partition_keys(self, ctx: StepContext, partition: Mapping[str, Any]) -> Sequence[Sequence[str]]:
        return [key for key in self.reader.partition_keys(ctx, partition) if key and set(key) <= set(self.key.fields)]

    def key_collations(self, ctx: StepContext, partition: Mapping[str, Any]) -> Mapping[str, str]:
        return self.reader.key_collations(ctx, partition)

    def replan(self, ctx: StepContext, partitions: Sequence[StoredPartition]) -> Mapping[str, Any]:
        saved = {each.name: _split(each.checkpoint) for each in partitions}
        moved = super().replan(ctx, [each._replace(checkpoint=saved[each.name][0]) for each in partitions])
        return {name: None if at is None else _join(at, saved[name][1]) for name, at in moved.items()}

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        (start, saved), reader = _split(checkpoint), self.reader
        self._check_stored(ctx, None if checkpoint is None else saved)
        self._is_sorted = (
            bool(self.key.fields) and isinstance(reader, Querying) and reader.sort_by(ctx, self.key.fields)
        )
        # A user's subclass may read other items than those that `peek` shows.
        if not (isinstance(reader, Peeking) and is_ours(type(reader))):
            self.reader = Lookahead(reader)
        self._execution = ctx.execution_id
        # The input may have been mended before a restart.
        if saved.get("checked_by") != self._execution:
            with closing(copy.copy(self.reader)) as scout:
                scout.open(ctx, None)
                if checkpoint is None:
                    start = copy.deepcopy(scout.checkpoint())  # So that what is read is what was checked.
                check_runs(scout, self.key, is_sorted=self._is_sorted)
        self._last: str | None = saved.get("last")
        """The digest of the previous group's key."""
        self._doubt: str | None = saved.get("doubt")
        """The error of a record that has ended the previous group, and may belong to the next."""
        self._group, self._count = _OpenGroup(), 0
        self._delivered: list[tuple[object, list[int | BadRecord]]] = []
        self.reader.open(ctx, start)

    def read_into(self, items: list[Any], limit: int) -> None:
        while limit and (group := self._read_group()).members:
            digest = None if group.key is UNKNOWN else key_digest(group.key)
            is_late, doubt = digest is not None and digest == self._last, self._doubt
            errors = [str(each) for each in group.members if isinstance(each, BadRecord)]
            self._last, self._doubt = digest, errors[-1] if group.ends_in_doubt else None
            if errors or doubt:
                raise self._bad_group(group, errors, doubt)
            if not is_late:
                items.append(Group(group.items, group.key, self.key.named(group.key)))
                self._delivered.append((group.key, group.members))
                limit -= 1
            # In a database, such rows were added after their group was read, and are left for the next run.
            elif not self._is_sorted:
                raise InputError(
                    f"The input now has more items with {self.key.show(group.key)}, whose group this job has already "
                    "committed. Take them out and restart. Or undo what the job has written, and launch with --new."
                )

    def set_aside(self) -> AbstractContextManager[None]:
        self._check_between_groups()
        state = {"_delivered": self._delivered, "_last": self._last, "_doubt": self._doubt, "_group": _OpenGroup()}
        self._delivered, self._count = [], 0
        return back_at(self, cast(CheckingWrites, self.reader).set_aside(), _count=0, **state)

    def checkpoint(self) -> dict[str, object]:
        self._check_between_groups()
        self._delivered, self._count = [], 0
        stored = {"by": self.key.fields, "last": self._last, "doubt": self._doubt, "checked_by": self._execution}
        return _join(self.reader.checkpoint(), stored)

    def locate(self, index: int) -> Origin:
        return self._origin(*self._delivered[index])

    def key_of(self, index: int) -> object:
        return self._delivered[index][0]

    def read_again(self, indexes: Sequence[int]) -> list[Group[object]]:
        """Each item as a group of its own, since they may no longer share a key."""
        members = [each for index in indexes for each in self._delivered[index][1] if isinstance(each, int)]
        items = self.reader.read_again(members) if isinstance(self.reader, Rereading) else ()
        return [Group([item], self.key.of(item)) for item in items]

    def _check_between_groups(self) -> None:
        if self._group.members:
            raise InputError(
                f"A read failed in the middle of the group {self.key.show(self._group.key)}, and Skip names its "
                "error. Name that error in Retry instead, then restart."
            )

    def _read_group(self) -> _OpenGroup:
        """Read up to the next key. After an error, another call goes on with the same group."""
        group, peek = self._group, cast(Peeking[Any], self.reader).peek
        while ahead := peek():
            key = key_of(ahead[0], self.key)
            if key is UNKNOWN:
                # Each of several such records in a row is a skip of its own, so that the limit on skips holds.
                if group.ends_in_doubt:
                    break
            elif group.key is UNKNOWN:
                group.key = key
            elif key != group.key:
                break
            if isinstance(ahead[0], Unreadable):
                move_past(self.reader)
                group.members.append(ahead[0].error)
            else:
                self.reader.read_into(group.items, 1)
                group.members.append(self._count)
                self._count += 1
            group.ends_in_doubt = key is UNKNOWN
        self._group = _OpenGroup()
        return group

    def _origin(self, key: object, members: Sequence[int | BadRecord]) -> Origin:
        """The place of a group's first record, with the text of all of them."""
        found = [each.origin if isinstance(each, BadRecord) else self.reader.locate(each) for each in members]
        if found[0] is None or found[0].line is None:
            return Origin(None if key is UNKNOWN else self.key.show(key))
        records = "\n".join(each.record for each in found if each and each.record is not None)
        return Origin(found[0].source, found[0].line, records or None, found[0].header)

    def _bad_group(self, group: _OpenGroup, errors: list[str], doubt: str | None) -> BadRecord:
        if errors:
            more = f", and {len(errors) - 1} more of its records are bad" if len(errors) > 1 else ""
            outcome = f"So the whole group {self.key.show(group.key)} is left out{more}."
        else:
            outcome = f"That record may belong to the group {self.key.show(group.key)}, so all of it is left out."
        message = errors[0] if errors else doubt
        return BadRecord(
            f"{message}" if group.key is UNKNOWN else f"{message} {outcome}", self._origin(group.key, group.members)
        )

    def _check_stored(self, ctx: StepContext, saved: Mapping[str, Any] | None) -> None:
        if saved is not None and saved.get("by") != self.key.fields:
            raise InputError(
                f"Step {ctx.step_name!r} began without Grouped, or with another by=. Restore its reader and restart. "
                "Or undo what the job has written, and launch with --new, which repeats the whole job."
            )
        if (
            ctx.partition_name is None
            or plans.is_range_of(ctx.partition, self.key)
            or self.partition_keys(ctx, ctx.partition)
        ):
            return
        raise DefinitionError(
            f"The partitioner of step {ctx.step_name!r} could cut a group in two. Leave it out, and Grouped splits its "
            "input by its own key. Then launch with --new, because a restart keeps the partitions."
        )


def _join(inner: object, own: Mapping[str, object]) -> dict[str, object]:
    """Keep the inner reader's keys at the top, where its other partitions and the export of skips look for them."""
    if isinstance(inner, dict) and _OWN not in inner:
        return {**inner, _OWN: dict(own)}
    return {_OWN: {**own, "reader": inner}}


def _split(checkpoint: object) -> tuple[object, dict[str, Any]]:
    if not (isinstance(checkpoint, dict) and _OWN in checkpoint):
        return None, {}
    inner = dict(checkpoint)
    own = dict(inner.pop(_OWN))
    return own.pop("reader", inner), own
