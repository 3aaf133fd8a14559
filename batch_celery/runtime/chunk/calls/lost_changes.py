"""Keeps a call's changes to a loaded ORM object in its result, or else refuses them.

A chunk's writer saves such changes, so users expect that here too. But only the result of a call is stored. After a
restart the item is read afresh and the call is not repeated. So a call that returns its item has the item's changed
columns stored. A related object's are refused: calls that share it would each start from the same value.
"""

from collections.abc import Sequence
from typing import cast

from batch_celery.errors import StepError
from batch_celery.model.for_each import ForEach
from batch_celery.runtime.claim import ClaimedUnit, UnsavedChange
from batch_celery.runtime.orm.graph import reachable, states_in
from batch_celery.runtime.orm.history import as_read, changed_in_place, plain_columns, same


class LostChanges:
    """Make it before a call, and give it the result once the call has returned."""

    def __init__(self, claim: ClaimedUnit, step: ForEach, item: object) -> None:
        self._claim, self._step, self._item = claim, step, item
        self._before, self._writes = self._unsaved(), claim.transaction.writes

    def kept_in(self, result: object) -> object:
        """The result to store, with a `ChangedRow` in the item's place."""
        item, is_list = self._item, type(result) in (list, tuple)
        parts = cast(Sequence[object], result) if is_list else [result]
        row = self._claim.as_changed_row(item) if any(part is item for part in parts) else None
        self._check(None if row is None else id(item))
        if row is None:
            return result
        return [row if part is item else part for part in parts] if is_list else row

    def _check(self, kept: int | None) -> None:
        step, is_serial = self._step, self._step.concurrency == 1
        # It does its own saving, perhaps by an UPDATE that the object does not show.
        if is_serial and not step.has_writer and self._claim.transaction.writes > self._writes:
            return
        lost = [each for each in self._unsaved() - self._before if kept is None or each.holder != kept]
        if not lost:
            return
        lost.sort(key=lambda each: each.field)
        raise StepError(
            f"The function of step {step.name!r} changed {', '.join(each.field for each in lost)}, which would not be "
            "saved: only a call's result is kept. To save the item's own columns, return the item, and give the step "
            f"writer={lost[0].writer}. Make any other change in a writer, or save it in the function"
            f"{'' if is_serial else ', with concurrency=1'}. Then restart. The call is made again, with the same key."
        )

    def _unsaved(self) -> set[UnsavedChange]:
        return {change for find in (_mapped_changes, *self._claim.change_finders) for change in find(self._item)}


def _mapped_changes(item: object) -> list[UnsavedChange]:
    """An object that is in a session is saved by that."""
    return [
        UnsavedChange(f"{state.class_.__name__}.{key}", "OrmWriter()", id(state.obj()) if key in columns else None)
        for state in reachable(states_in(item))
        if state.key is not None and state.session is None and not state.was_deleted
        for columns in (plain_columns(state),)
        for key in (*state.committed_state, *changed_in_place(state))
        if key not in state.mapper.column_attrs or not same(state.dict.get(key), as_read(state, key))
    ]
