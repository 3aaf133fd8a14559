"""`ctx.session`. It has a module of its own because the ORM is slow to import, and most steps never need it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, event, inspect
from sqlalchemy.orm import Mapper, Session, SessionTransaction
from sqlalchemy.orm.attributes import flag_modified

from batch_celery.model.raising import contextmanager
from batch_celery.runtime.orm.checks import Checks
from batch_celery.runtime.orm.graph import State, state_of
from batch_celery.runtime.orm.history import has_changes, is_from_reader, note_as_read
from batch_celery.runtime.orm.json_columns import mark_object
from batch_celery.runtime.orm.loaded import LoadedObjects
from batch_celery.runtime.orm.plain_updates import BulkUpdater, PlainUpdates
from batch_celery.runtime.orm.saving import Attached
from batch_celery.runtime.undo.mapped import RestoringSession

T = TypeVar("T")


class StepSession(Session, RestoringSession):
    """A session whose `close` keeps its work for the step's commit.

    An ordinary session would roll back to its savepoint, and so silently drop what `ctx.connection` wrote as well.
    Within a chunk it also overwrites no concurrent change, and merges only changes; see this package's docstring.
    """

    def __init__(self, bind: Connection, objects: LoadedObjects, **options: Any) -> None:
        super().__init__(bind, **options)
        self.objects, objects.session = objects, self
        self.checks, self.attached = Checks(self), Attached(self)
        self.attached_before: WeakKeyDictionary[SessionTransaction, int] = WeakKeyDictionary()
        """How many objects were attached when each savepoint was set."""

    def close(self) -> None:
        if self.in_transaction() and self.is_active:
            self.commit()
        super().close()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.rollback()
        self.close()

    def discard(self) -> None:
        super().close()

    def expire_all(self) -> None:
        self.checks.forget()
        super().expire_all()

    def merge(self, instance: T, *, load: bool = True, options: Any = None) -> T:
        """Save what was changed on a loaded object and on all that it leads to.

        An ordinary merge copies every loaded value, and so reverts what others have changed since.
        """
        if not (load and self.objects.in_chunk) or (root := state_of(instance)) is None:
            return super().merge(instance, load=load, options=options)
        states = self.attached.outside([root])
        if root not in self.attached and all(state.key is None for state in states):
            return super().merge(instance, options=options)
        # An unchanged object that differs from its row may be a copy from another database, which must not be dropped.
        may_be_copy = states and root.key and not (is_from_reader(root) or has_changes(root))
        if may_be_copy:
            self.checks.expected[root] = set(root.mapper.column_attrs.keys()).intersection(root.dict)
        self.save(states, [root], merge=True)
        return instance if root in self.attached else cast(T, self.get_one(root.class_, root.identity, options=options))

    def merge_all(self, instances: Iterable[T], *, load: bool = True, options: Any = None) -> Sequence[T]:
        return [self.merge(instance, load=load, options=options) for instance in instances]

    def delete(self, instance: object) -> None:
        """Also save what was changed on the objects that a loaded one leads to, such as its parent's total."""
        root = state_of(instance)
        if not self.objects.in_chunk or root is None or root.key is None or root in self.attached:
            super().delete(instance)
            return
        with self._in_a_write():
            self.save(self.attached.outside([root]), [])
            super().delete(instance)

    def delete_all(self, instances: Iterable[object]) -> None:
        for instance in instances:
            self.delete(instance)

    def save(self, states: Sequence[State], roots: Sequence[State], *, merge: bool = False) -> None:
        """Attach `states` until the end of the write, or else save them at once. Loaded `roots` must still exist."""
        self.objects.note_save()
        for state in roots:
            if state.key is not None and state not in self.attached:
                self.checks.expected.setdefault(state, set())
        with self._in_a_write():
            self.objects.mementos += self.attached.attach(states, roots if merge else None)

    def plain_updates(self, states: Sequence[State], roots: Sequence[State]) -> PlainUpdates | None:
        """The changes to `states`, if `save_in_place` can stand in for `save` and `flush`."""
        if self.objects.are_all_saved and self.objects.in_write and set(states).issuperset(roots):
            return PlainUpdates.find(self, states)
        return None

    def save_in_place(
        self, updates: PlainUpdates, states: Sequence[State], roots: Sequence[State], bulk: BulkUpdater | None
    ) -> None:
        """`save` and `flush` for objects that need not be attached."""
        self.objects.note_save()
        updates.write(self, roots, bulk)
        self.objects.note_saved_in_place(states, updates.mark_saved)

    @contextmanager
    def _in_a_write(self) -> Iterator[None]:
        """Make the block a part of the writer's current call. Outside such a call, it is a write of its own."""
        if self.objects.in_write:
            yield
        else:
            with self.objects.write():
                yield
                self.release()

    def release(self) -> None:
        """Flush, and detach what `save` attached."""
        if self.attached.mementos or self.checks.expected:
            self.attached.flag_changes()
            self.flush()
            if self.checks.expected:
                self.checks.run()
            self.checks.forget(self.attached.release())

    def undo_attached(self, kept: int = 0) -> None:
        self.checks.forget(self.attached.undo(kept))
        if not kept:
            self.checks.expected.clear()


@event.listens_for(StepSession, "before_flush")
def _check_rows(session: StepSession, *rest: object) -> None:
    if session.objects.in_chunk:
        changes = session.checks.run()
        session.attached.note_written(changes)
        for state, keys in changes.items():
            if state.key is not None:
                note_as_read(state, keys)


@event.listens_for(StepSession, "after_transaction_create")
def _count_attached(session: StepSession, transaction: SessionTransaction) -> None:
    if transaction.parent is None or transaction.nested:
        session.attached_before[transaction] = len(session.attached.mementos)


@event.listens_for(StepSession, "after_soft_rollback")
def _give_changes_back(session: StepSession, transaction: SessionTransaction) -> None:
    """A writer may roll back by itself, and then merge the same items again."""
    if (kept := session.attached_before.get(transaction)) is not None:
        session.undo_attached(kept)
        session.checks.forget([state for state in session.checks.states() if state.expired or state.key is None])


@event.listens_for(StepSession, "loaded_as_persistent", raw=True)
def _note_loaded(session: StepSession, state: State) -> None:
    if session.objects.in_chunk:
        mark_object(state.obj())
        note_as_read(state)


@event.listens_for(Mapper, "refresh", raw=True)
def _note_refreshed(state: State, context: object, keys: Iterable[str] | None) -> None:
    if isinstance(getattr(context, "session", None), StepSession):
        mark_object(state.obj())
        note_as_read(state, None if keys is None else set(keys))


@event.listens_for(StepSession, "persistent_to_transient")
def _links_are_new_again(session: Session, instance: Any) -> None:
    """After a rollback, SQLAlchemy still regards an object's many-to-many rows as saved. A retry would omit them."""
    state = inspect(instance)
    for relationship in state.mapper.relationships:
        if relationship.secondary is not None and not relationship.viewonly and relationship.key in state.dict:
            flag_modified(instance, relationship.key)
