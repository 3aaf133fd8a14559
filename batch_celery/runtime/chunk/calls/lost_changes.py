"""Refuses a call that changes a loaded ORM object without saving it.

A chunk's writer saves such changes, so users expect that here too. But only the result of a call is stored. After a
restart the item is read afresh and the call is not repeated, so the change could not be kept.
"""

from batch_celery.errors import StepError
from batch_celery.model.for_each import ForEach
from batch_celery.runtime.claim import ClaimedUnit, UnsavedChange
from batch_celery.runtime.orm.graph import reachable, states_in
from batch_celery.runtime.orm.history import as_read, changed_in_place, same


class LostChanges:
    """Make it before a call, and `check` it once the call has returned."""

    def __init__(self, claim: ClaimedUnit, step: ForEach, item: object) -> None:
        self._claim, self._step, self._item = claim, step, item
        self._before, self._writes = self._unsaved(), claim.transaction.writes

    def check(self) -> None:
        step, is_serial = self._step, self._step.concurrency == 1
        # It does its own saving, perhaps by an UPDATE that the object does not show.
        if is_serial and not step.has_writer and self._claim.transaction.writes > self._writes:
            return
        if not (lost := sorted(self._unsaved() - self._before)):
            return
        raise StepError(
            f"The function of step {step.name!r} changed {', '.join(each.field for each in lost)}, which would not be "
            "saved: only a call's result is kept. Leave the object as it is, return a dict of its primary key and the "
            f"new values, and give the step writer={lost[0].writer}. Or save the object in the function"
            f"{'' if is_serial else ', with concurrency=1'}. Then restart. The call is made again, with the same key."
        )

    def _unsaved(self) -> set[UnsavedChange]:
        return {change for find in (_mapped_changes, *self._claim.change_finders) for change in find(self._item)}


def _mapped_changes(item: object) -> list[UnsavedChange]:
    """An object that is in a session is saved by that."""
    return [
        UnsavedChange(f"{name}.{key}", f"lambda rows, ctx: ctx.session.execute(update({name}), rows)")
        for state in reachable(states_in(item))
        if state.key is not None and state.session is None and not state.was_deleted
        for name in (state.class_.__name__,)
        for key in (*state.committed_state, *changed_in_place(state))
        if key not in state.mapper.column_attrs or not same(state.dict.get(key), as_read(state, key))
    ]
