"""Decides whether a change to a loaded object that was not saved fails a chunk step. This is the same for every ORM.

Such a change is fine if it only prepares an export, or if a built-in writer copies the object. Otherwise it counts as
lost if the step's writer writes to the database. A writer function shows that only by doing so.
"""

import dis
from collections.abc import Callable, Sequence
from itertools import pairwise
from types import FunctionType

from batch_celery.errors import StepError


class UnsavedRule:
    def __init__(self) -> None:
        self.write_checks: list[Callable[[Sequence[object], Sequence[object]], None]] = []
        """A framework adds one for its own objects. It gets the arguments `items` and `copied` of `check_write`."""
        self.is_refused = False
        """The step is known to write to the database, or its processor can return nothing to export."""
        self.pending: StepError | None = None
        """The error for a filtered item, while it is not known whether the step is an export."""

    def note_processor(self, processor: object) -> None:
        self.is_refused |= _returns_only_none(processor)

    def note_write(self) -> None:
        self.is_refused = True
        if self.pending is not None:
            raise self.pending

    def note_filtered(self, field: str) -> None:
        self.pending = StepError(
            f"The processor changed {field} and then returned None, which filters the item out and saves nothing. To "
            "keep the change, return the item, or save it in the processor. To filter the item, test it before you "
            "change it. Then restart."
        )
        if self.is_refused:
            raise self.pending


def unsaved_by_writer(field: str, remedy: str) -> StepError:
    return StepError(
        f"{field} was changed on a loaded object, but the writer saved only other things. To save all of the changes, "
        f"{remedy}. If the new value is only meant for a copy, do not set it on the loaded object. Then restart."
    )


def _returns_only_none(processor: object) -> bool:
    """Whether it lacks a `return` with a value. The writer is then never called, so it cannot show what it would do."""
    function = getattr(processor, "__func__", processor)
    if not isinstance(function, FunctionType):
        return False
    for before, each in pairwise(dis.get_instructions(function)):
        if each.opname == "RETURN_CONST" and each.argval is not None:
            return False
        is_none = before.opname == "LOAD_CONST" and before.argval is None and not each.is_jump_target
        if each.opname == "RETURN_VALUE" and not is_none:
            return False
    return True
