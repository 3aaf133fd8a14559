"""Follows the mapped objects of the open chunk from the processor to the write."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from batch_celery.errors import StepError
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.orm.earlier import Earlier, call_noting_changes
from batch_celery.runtime.orm.graph import State, family, reachable, shared, states_in, states_in_all
from batch_celery.runtime.orm.history import (
    changed_column,
    has_changes,
    has_sql,
    is_from_reader,
    is_with_reader,
    note_if_new,
)
from batch_celery.runtime.orm.mementos import Memento, revert
from batch_celery.runtime.orm.unsaved import Unsaved
from batch_celery.runtime.undo.mapped import is_in_app_session

if TYPE_CHECKING:
    from batch_celery.runtime.orm.saving import SavingSession


class LoadedObjects:
    """What the chunk loop and `ctx.session` know of the objects that were loaded elsewhere."""

    def __init__(self) -> None:
        self.session: SavingSession | None = None
        self.in_chunk = self.in_write = False
        self.are_saved = False
        """The step saves such objects. If its writer is a function, that is known only once it merges one."""
        self.are_all_saved = False
        """The writer is just an `OrmWriter`. So it leaves no change unsaved, and nothing else runs in a write."""
        self.mementos: list[Memento] = []
        """What is needed to put the open chunk's objects back, oldest first."""
        self.unsaved = Unsaved(())
        self._sources: dict[int, list[object]] = {}
        self._results: list[object] = []
        self._noted: set[State] = set()
        self._earlier = Earlier()
        self._after_write: list[Callable[[], None]] = []
        self._saves = 0
        self._refusal: StepError | None = None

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
    def write(self, items: Sequence[object] = ()) -> Iterator[None]:
        """Around a call of the writer. What it attaches to the session stays there until `release`."""
        self.in_write, self.unsaved = True, Unsaved(() if self.are_all_saved else items)
        try:
            yield
            for mark_saved in self._after_write:
                mark_saved()
        except BaseException:
            if self.session is not None:
                self.session.undo_attached()
            raise
        finally:
            self.in_write, self.unsaved = False, Unsaved(())
            self._after_write.clear()
            if self.session is not None:
                self.session.attached.mementos.clear()

    def release(self) -> None:
        if self.session is not None:
            self.unsaved.has_saved |= self.session.has_pending()
            self.session.release()
        self.unsaved.check(self.session)

    def watching(self, processor: Callable[[Any], Any], items: Sequence[object]) -> Callable[[Any], Any]:
        """The processor to use for these items."""
        return partial(self._process, processor) if items and states_in(items[0]) else processor

    def sources(self, result: object) -> list[State]:
        """The objects from which the processor made `result`."""
        return states_in_all(self._sources.get(id(result), ()))

    def all_sources(self, results: Iterable[object]) -> list[State]:
        return [state for result in results for state in self.sources(result)] if self._sources else []

    def note_save(self) -> None:
        self.are_saved, self._saves = True, self._saves + 1
        if self._refusal is not None:
            raise self._refusal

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
        if result is None and saves == self._saves:
            self._filter(mementos, mementos[len(own) :], touched.difference(own, parents))
        elif result is not item:
            self._sources.setdefault(id(result), []).append(item)
            self._results.append(result)  # Keeps its id from passing to another object.
        return result

    def _refuse_lost_change(self, changed: set[State]) -> None:
        """Refuse a change to an earlier chunk's object. Whether it is saved would depend on the size of the chunks."""
        for state in filter(has_changes, changed):
            raise StepError(
                f"The processor changed {state.class_.__name__} {', '.join(map(str, state.identity))}, which it has "
                "kept from an earlier chunk. The present item does not lead to it, so the change would not be saved. "
                "Load the object with current_step().session.get() each time, then restart."
            )

    def _filter(self, mementos: list[Memento], parents: list[Memento], others: set[State]) -> None:
        """Undo the changes to an item that was filtered out. Refuse changes to other objects, which may be wanted."""
        columns = [(each.state, each.changed_column()) for each in parents]
        for state, column in (*columns, *((each, changed_column(each)) for each in others)):
            if column and not self._is_attached(state):
                self._refusal = StepError(
                    f"The processor changed {state.class_.__name__}.{column} and then returned None, which leaves its "
                    f"{mementos[0].state.class_.__name__} unsaved. To save the changes, return the item. To drop them, "
                    "return None before making them. Then restart."
                )
                if self.are_saved:
                    raise self._refusal
                return
        self._restore(mementos, links=True)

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
