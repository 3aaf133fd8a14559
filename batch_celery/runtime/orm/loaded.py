"""Follows the mapped objects of the open chunk from the processor to the write."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from batch_celery.errors import StepError
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.orm.earlier import Earlier, call_noting_changes
from batch_celery.runtime.orm.graph import State, family, reachable, shared, states_in, states_in_all
from batch_celery.runtime.orm.history import (
    has_changes,
    has_sql,
    is_from_reader,
    is_with_reader,
    note_if_new,
)
from batch_celery.runtime.orm.mementos import Memento, revert
from batch_celery.runtime.orm.unsaved import Unsaved, row_changes
from batch_celery.runtime.orm.unsaved_rule import UnsavedRule, unsaved_by_writer
from batch_celery.runtime.transaction.step_transaction import StepTransaction
from batch_celery.runtime.undo.mapped import is_in_app_session

if TYPE_CHECKING:
    from batch_celery.runtime.orm.saving import SavingSession


class LoadedObjects:
    """What the chunk loop and `ctx.session` know of the objects that were loaded elsewhere."""

    def __init__(self, transaction: StepTransaction) -> None:
        self._transaction = transaction
        self.session: SavingSession | None = None
        self.in_chunk = self.in_write = False
        self.are_saved = False
        """The step saves such objects. If its writer is a function, that is known only once it merges one."""
        self.are_all_saved = False
        """The writer is just an `OrmWriter`. So it leaves no change unsaved, and nothing else runs in a write."""
        self.mementos: list[Memento] = []
        """What is needed to put the open chunk's objects back, oldest first."""
        self.rule = UnsavedRule()
        self._unsaved = Unsaved(transaction)
        self._sources: dict[int, list[object]] = {}
        self._results: list[object] = []
        self._noted: set[State] = set()
        self._earlier = Earlier()
        self._after_write: list[Callable[[], None]] = []
        self._saves = 0

    @contextmanager
    def chunk(self) -> Iterator[None]:
        self.in_chunk = True
        if self.are_saved:
            self._earlier.add(each.state for each in self.mementos)
        for each in (self.mementos, self._sources, self._results, self._noted):
            each.clear()
        try:
            yield
        finally:
            self.in_chunk = False

    @contextmanager
    def write(self) -> Iterator[None]:
        """Around a call of the writer. What it attaches to the session stays there until `release`."""
        self.in_write = True
        try:
            yield
            for mark_saved in self._after_write:
                mark_saved()
        except BaseException:
            if self.session is not None:
                self.session.undo_attached()
            raise
        finally:
            self.in_write = False
            self._after_write.clear()
            if self.session is not None:
                self.session.attached.mementos.clear()

    def release(self) -> None:
        if self.session is not None:
            self.session.release()

    def check_write(
        self, items: Sequence[object], sql_writes_before: int, *, is_part: bool, copied: Sequence[object] = ()
    ) -> None:
        """Refuse a write that has run SQL, and has left changes to what these items lead to unsaved.

        If it `is_part` of a chunk, a shared parent and its other children may hold the changes of later parts.
        The writer has stored the columns of the `copied` items, so changes to those are not lost.
        """
        self._transaction.scopes.flush()
        if self._transaction.sql_writes == sql_writes_before:
            return
        self.rule.note_write()
        roots = states_in_all(items)
        own, parents = family(roots) if is_part else (reachable(roots), [])
        stored = set(states_in_all(copied))
        own = [state for state in own if state not in stored]
        if field := self._find_unsaved(own) or self._find_unsaved(parents, in_full=False):
            raise unsaved_by_writer(field, "write with OrmWriter(), or call ctx.session.merge(item) after making them")
        for check in self.rule.write_checks:
            check(items, copied)

    def watching(
        self, processor: Callable[[Any], Any], items: Sequence[object], *, may_save: bool
    ) -> Callable[[Any], Any]:
        """The processor to use for these items. `may_save` is False if the writer cannot save objects."""
        if not (items and states_in(items[0])):
            return processor
        return partial(self._process if may_save else self._process_for_copy, processor)

    def sources(self, result: object) -> list[State]:
        """The objects from which the processor made `result`."""
        return states_in_all(self._sources.get(id(result), ()))

    def all_sources(self, results: Iterable[object]) -> list[State]:
        return [state for result in results for state in self.sources(result)] if self._sources else []

    def note_save(self) -> None:
        self.are_saved, self._saves = True, self._saves + 1
        self.rule.note_write()

    def note_saved_in_place(self, states: Iterable[State], mark_saved: Callable[[], None]) -> None:
        """These objects were saved without being attached. `mark_saved` is called if the whole write succeeds."""
        self.mementos += (Memento(state) for state in states if state not in self._noted)
        self._after_write.append(mark_saved)

    def share_changes(self, results: Sequence[object]) -> bool:
        """Whether a changed object belongs to several of the results, so that one cannot be left out of the write."""
        changed = (state for state in self._shared(results) if state.key is not None and not self._is_attached(state))
        return any(map(has_changes, changed))

    def share_sql(self, results: Sequence[object]) -> bool:
        """Whether several results may have set one column to SQL expressions, of which only the last would run."""
        if not (self._noted or self.are_saved):
            return False
        states = [*self._noted, *reachable(states_in_all(results), self._noted)]
        set_to_sql = {state for state in states if state.key is not None and has_sql(state)}
        return bool(set_to_sql) and not set_to_sql.isdisjoint(self._shared(results))

    def put_back(self, items: Iterable[object], results: Iterable[object], since: int = 0) -> None:
        """Undo what was done to the objects after the first `since` mementos, because its SQL was rolled back."""
        if not (self.mementos or self.are_saved):
            return
        read = states_in_all(items)
        touched = reachable([*read, *states_in_all(results)])
        undone, self.mementos[since:] = self.mementos[since:], []
        self._restore(undone)
        self._noted.difference_update(each.state for each in undone)
        # The processor got the other objects elsewhere, as from a cache. They have no memento from before the change.
        for state in set(touched).difference(reachable(read)) if self.are_saved else ():
            if state.key is not None and state.modified and not self._is_attached(state):
                revert(state)

    def _process(self, processor: Callable[[Any], Any], item: object) -> object:
        own, parents = family(states_in(item))
        mementos, saves = [], self._saves
        for state in own + parents:
            note_if_new(state)
            mementos.append(Memento(state, contents=True))
        try:
            is_detached = own and not self._is_attached(own[0]) and is_from_reader(own[0])
            result, touched = call_noting_changes(processor, item, own[0]) if is_detached else (processor(item), set())
        except Exception:
            self._restore(mementos, links=True)
            raise
        for memento in mementos:
            if memento.state not in self._noted:
                self._noted.add(memento.state)
                self.mementos.append(memento)
        if self._earlier.has_changed and (changed := self._earlier.take_changed() - self._noted):
            self._refuse_lost_change(changed.difference(reachable([*states_in(item), *states_in(result)])))
        if result is None:
            self._check_filtered(mementos, touched.difference(own, parents))
            if saves == self._saves:
                self._restore(mementos, links=True)
        elif result is not item:
            self._sources.setdefault(id(result), []).append(item)
            self._results.append(result)  # Keeps its id from passing to another object.
        return result

    def _process_for_copy(self, processor: Callable[[Any], Any], item: object) -> object:
        """Nothing needs to be put back, so this spares the mementos. The write checks the parents."""
        result = processor(item)
        if result is None and self.rule.pending is None and (field := self._find_unsaved(family(states_in(item))[0])):
            self.rule.note_filtered(field)
        return result

    def _find_unsaved(self, states: Iterable[State], *, in_full: bool = True) -> str | None:
        changes = ((state, key) for state in states for key in row_changes(state) if not self._is_attached(state))
        return self._unsaved.find(changes, in_full=in_full)

    def _refuse_lost_change(self, changed: set[State]) -> None:
        """Refuse a change to an earlier chunk's object. Whether it is saved would depend on the size of the chunks."""
        for state in filter(has_changes, changed):
            raise StepError(
                f"The processor changed {state.class_.__name__} {', '.join(map(str, state.identity))}, which it has "
                "kept from an earlier chunk. The present item does not lead to it, so the change would not be saved. "
                "Load the object with current_step().session.get() each time, then restart."
            )

    def _check_filtered(self, mementos: list[Memento], others: set[State]) -> None:
        """Look for unsaved changes that the processor made to an item that it filtered out, or to other objects."""
        if self.rule.pending is not None:
            return
        changes = [(state, key) for state in others for key in row_changes(state)]
        for memento in mementos:
            if has_changes(state := memento.state):
                changes += [(state, key) for key in (*memento.changed_columns(), *memento.changed_links())]
        if field := self._unsaved.find(each for each in changes if not self._is_attached(each[0])):
            self.rule.note_filtered(field)

    def _restore(self, mementos: list[Memento], *, links: bool = False) -> None:
        mementos = [each for each in mementos if not self._is_attached(each.state)]
        for memento in mementos if links else ():
            memento.restore_links()
        for memento in reversed(mementos):
            memento.restore()

    def _shared(self, results: Sequence[object]) -> list[State]:
        return shared([*states_in(result), *self.sources(result)] for result in results)

    def _is_attached(self, state: State) -> bool:
        """Such an object is put back by the session's rollback."""
        if is_with_reader(state):
            return False
        return (self.session is not None and state in self.session.attached) or is_in_app_session(state)
