"""Writes mapped objects through the step's session."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from batch_celery.errors import StepError
from batch_celery.items.sql.writing.changed_rows import as_changed_row, with_objects
from batch_celery.items.sql.writing.generated_ids import GeneratedIds
from batch_celery.items.sql.writing.orm_tables import OrmTables
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Writer
from batch_celery.runtime.context import claim_of
from batch_celery.runtime.orm.graph import State, is_container, state_of, states_in
from batch_celery.runtime.orm.history import has_changes
from batch_celery.runtime.undo.snapshots import IMMUTABLE

if TYPE_CHECKING:
    from batch_celery.runtime.orm.session import StepSession


class OrmWriter(Writer[Any]):
    """Inserts new ORM objects and saves the changes made to loaded ones, with the ORM's cascades and events.

    An item is an object, or dicts, lists and tuples of them. With `merge`, a new object whose primary key is there
    already updates that row.
    """

    sql_only = True

    def __init__(self, *, merge: bool = False) -> None:
        self.merge = merge

    def upsert_keys(self, ctx: StepContext) -> list[tuple[str, ...]]:
        return [()] if self.merge else []

    def open(self, ctx: StepContext, checkpoint: object) -> None:
        self._ctx = ctx
        self._generated = GeneratedIds.of_step(ctx, checkpoint) if self.merge else GeneratedIds(None)
        self._tables = OrmTables(self._generated if self.merge else None)
        claim = claim_of(ctx)
        claim.objects.are_saved = claim.objects.rule.is_refused = True
        claim.objects.are_all_saved = type(getattr(claim.step, "writer", None)) is OrmWriter
        claim.as_changed_row = as_changed_row

    def checkpoint(self) -> dict[str, object] | None:
        return self._generated.checkpoint()

    def rewind(self, checkpoint: object) -> None:
        self._generated.rewind(checkpoint)

    def write(self, items: Sequence[Any]) -> None:
        session = cast("StepSession", self._ctx.session)
        self._tables.watch(session)
        items = [with_objects(session, item) for item in items]
        roots = [state for item in items for state in _states(item)]
        if self.merge:
            new = [state for state in roots if state.transient]
            roots = [state for state in roots if not state.transient]
            for state in new:
                self._tables.check_merge(state.obj())
                session.merge(state.obj())
        # The processor may have changed the item that it was given, and returned another.
        given = (state for state in session.objects.all_sources(items) if state.key is not None)
        changed = [state for state in session.attached.outside(given) if state.key and has_changes(state)]
        states = session.attached.outside([*roots, *changed])
        if updates := session.plain_updates(states, roots):
            session.save_in_place(
                updates, states, roots, self._tables.bulk_updater(session.connection(), updates.mapper)
            )
        elif any(state.key is not None for state in (*states, *roots)):
            session.save(states, roots, merge=self.merge)
        else:
            session.add_all(state.obj() for state in roots)
        session.flush()


def _states(item: Any) -> list[State]:
    """The states of the ORM objects in an item. Raises `StepError` if the item holds data that would go unsaved.

    Plain values beside the objects are allowed, as in a row that `SqlReader` gives.
    """
    if (state := state_of(item)) is not None:
        return [state]
    if is_container(item):
        states, is_row = states_in(item), isinstance(item, Mapping) or hasattr(item, "_fields")
        if states or not (is_row or item):
            for part in item.values() if isinstance(item, Mapping) else item:
                if isinstance(part, Iterator) or (states_in(part) if is_row else type(part) not in IMMUTABLE):
                    _states(part)
            return states
    raise StepError(
        f"OrmWriter takes mapped objects, alone or in lists, tuples and dicts, not a {type(item).__name__}. "
        "TableWriter takes plain rows."
    )
