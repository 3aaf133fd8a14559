"""The app's sessions as a participant in the step's transaction."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session, make_transient, make_transient_to_detached, scoped_session, sessionmaker
from sqlalchemy.orm.attributes import flag_modified

from batch_celery.errors import ConfigurationError
from batch_celery.runtime.app_sessions import probe
from batch_celery.runtime.app_sessions.view import View, Views
from batch_celery.runtime.transaction import statements
from batch_celery.runtime.transaction.beside import beside, refusal
from batch_celery.runtime.transaction.participant import Participant
from batch_celery.runtime.transaction.step_transaction import ParticipantFactory, StepTransaction
from batch_celery.runtime.undo.mapped import RESTORES_OBJECTS

_FEWEST_TO_PRUNE = 64


class _Running(threading.local):
    participant: "AppSessions | None" = None


_running = _Running()


def joining(factories: Iterable[object]) -> ParticipantFactory:
    """Check the value of `sessions=`, and have the sessions of these factories join each step."""
    given = [factories] if isinstance(factories, scoped_session | sessionmaker | Session) else list(factories)
    classes = []
    for factory in given:
        maker = factory.session_factory if isinstance(factory, scoped_session) else factory
        if not isinstance(maker, sessionmaker):
            raise ConfigurationError(
                f"sessions= takes a sessionmaker or a scoped_session of one, such as db.session, but got {factory!r}."
            )
        _instrument(maker.class_)
        classes.append(maker.class_)
    return partial(AppSessions, tuple(classes), [each for each in given if isinstance(each, scoped_session)])


class AppSessions(Participant):
    def __init__(
        self, classes: tuple[type, ...], registries: list[scoped_session[Any]], transaction: StepTransaction
    ) -> None:
        self.classes, self.transaction = classes, transaction
        self.is_active = transaction.transactional
        self._views = Views(transaction)
        self._sessions: dict[Session, dict[sa.Engine, View]] = {}
        self._prune_at = _FEWEST_TO_PRUNE
        self._outer, _running.participant = _running.participant, self
        # The caller of job.run keeps its own session, with whatever is pending there.
        self._set_aside: list[tuple[scoped_session[Any], Session | None]] = []
        for scoped in registries if self.is_active else ():
            with suppress(RuntimeError):  # Flask's has no scope until the step enters an application context.
                self._set_aside.append((scoped, scoped.registry() if scoped.registry.has() else None))
                scoped.registry.clear()

    def adopt(self, session: Session) -> None:
        if session not in self._sessions:
            if len(self._sessions) >= self._prune_at:
                self._prune()
            self._sessions[session] = {}
            session.info[RESTORES_OBJECTS] = True
            # Changing one of its objects sends no SQL, and may raise no event.
            self.transaction.scopes.touch(always=True)

    def bind_for(self, session: Session, chosen: sa.Engine | sa.Connection) -> sa.Engine | sa.Connection:
        self.adopt(session)
        if not isinstance(chosen, sa.Engine) or probe.obstacle(chosen, self.transaction.database):
            return chosen
        views = self._sessions[session]
        # A session takes only one connection for each engine, and every view has the step's engine.
        if not views:
            options = {name: value for name, value in chosen.get_execution_options().items() if "isolation" not in name}
            views[chosen] = View(self._views, options)
        first, view = next(iter(views.items()))
        if chosen.get_execution_options() != first.get_execution_options():
            raise self.transaction.refuse(
                "used one session with two engines that have different execution options. Use a session for each."
            )
        return view.connection

    def refuse_writes(self, connection: sa.Connection) -> None:
        """`connection` is one of the app's own. A retry or a takeover would repeat what it commits."""
        transaction = self.transaction
        if connection.engine is transaction.database.engine or transaction.may_write_elsewhere:
            return

        def check(_: object, cursor: object, statement: str, *rest: object) -> None:
            if self.is_active and statements.writes(statement):
                reason = probe.obstacle(connection.engine, transaction.database) or "Bind the session to an engine."
                raise transaction.refuse(
                    f"wrote to {connection.engine.url} outside its transaction, so a retry or a restart could write "
                    f"the same rows twice. {reason} For a write that need not commit with the checkpoint, use a "
                    "session that is not in sessions=, or a tasklet with transactional=False."
                )

        sa.event.listen(connection, "before_cursor_execute", check)

    @property
    def is_used(self) -> bool:
        return bool(self._sessions)

    def flush(self) -> None:
        if self._views.has_lost_work:
            raise self.transaction.refuse(
                "rolled back or closed a session that had uncommitted writes, and that also undid what was written "
                "in another way meanwhile. End one session's work before the next begins, or use only one."
            )
        # A session that only reads is left as it is. A reader may be in the middle of its result.
        for session in [each for each in self._sessions if self._has_work(each)]:
            expires, session.expire_on_commit = session.expire_on_commit, False
            try:
                session.commit()
            finally:
                session.expire_on_commit = expires

    def undo(self) -> None:
        with_work = [each for each in self._sessions if self._has_work(each)]
        with self._views.discarding():
            for session in with_work:
                session.rollback()
        self._expire_all()

    def savepoint(self) -> Callable[[], None]:
        return self._expire_all

    def suspend(self) -> None:
        self.is_active = False

    def resume(self) -> None:
        self.is_active = self.transaction.transactional

    def after_commit(self) -> None:
        for session in self._sessions:
            if session.expire_on_commit:
                session.expire_all()

    def before_disconnect(self) -> None:
        sessions, self._sessions = self._sessions, {}
        for session in sessions:
            session.info.pop(RESTORES_OBJECTS, None)
            with suppress(SQLAlchemyError), self._views.discarding():
                session.close()

    def close(self) -> None:
        self.is_active, _running.participant = False, self._outer
        for scoped, callers in self._set_aside:
            scoped.remove()
            if callers is not None:
                scoped.registry.set(callers)

    def _has_work(self, session: Session) -> bool:
        has_written = any(view.savepoint for view in self._sessions[session].values())
        return bool(has_written or not session.is_active or session.new or session.deleted or session.dirty)

    def _expire_all(self) -> None:
        for session in self._sessions:
            session.expire_all()

    def _prune(self) -> None:
        """Forget the sessions that were closed. A step may open one for each item."""
        self._sessions = {each: views for each, views in self._sessions.items() if _is_open(each)}
        self._prune_at = max(_FEWEST_TO_PRUNE, 2 * len(self._sessions))


def _is_open(session: Session) -> bool:
    return session.in_transaction() or bool(session.identity_map)


def _participant_of(session: Session) -> AppSessions | None:
    # Flask-SQLAlchemy would give all of those calls the same session, which is not safe for threads even to read with.
    if (transaction := beside.get()) is not None:
        remedy = "Load what it needs in the reader or with ctx.read_connection(), and save in the step's writer."
        raise refusal(transaction.step, "used a session of sessions=", remedy)
    participant = _running.participant
    return participant if participant and participant.is_active and isinstance(session, participant.classes) else None


def _instrument(kind: Any) -> None:
    """`kind` is the subclass that a sessionmaker has made for itself, so no other session is affected."""
    if sa.event.contains(kind, "after_begin", _note_connection):
        return
    choose = kind.get_bind

    def get_bind(session: Session, *arguments: Any, **options: Any) -> Any:
        chosen = choose(session, *arguments, **options)
        return participant.bind_for(session, chosen) if (participant := _participant_of(session)) else chosen

    kind.get_bind = get_bind
    sa.event.listen(kind, "after_begin", _note_connection)
    sa.event.listen(kind, "after_transaction_create", _note_use)
    sa.event.listen(kind, "before_attach", _note_use)
    sa.event.listen(kind, "detached_to_persistent", _note_attached)
    sa.event.listen(kind, "before_flush", _note_flush)


def _note_use(session: Session, *rest: object) -> None:
    if participant := _participant_of(session):
        participant.adopt(session)


def _note_connection(session: Session, _: object, connection: sa.Connection) -> None:
    if participant := _participant_of(session):
        participant.refuse_writes(connection)


# After `session.commit()`, the session takes its objects for saved. A skip or a retry may still undo that.


def _note_attached(session: Session, instance: object) -> None:
    """Once it is detached again, the item's snapshot gives it back the changes that it came with."""
    if (participant := _participant_of(session)) and participant.transaction.scopes.is_on:
        participant.transaction.on_undo(partial(_detach, session, instance))


def _note_flush(session: Session, *rest: object) -> None:
    if (participant := _participant_of(session)) and participant.transaction.scopes.is_on:
        for instance in session.new:
            participant.transaction.on_undo(partial(_make_new, instance, vars(instance).copy()))
        for instance in session.deleted:
            participant.transaction.on_undo(partial(_bring_back, session, instance))


def _detach(session: Session, instance: object) -> None:
    if instance in session:
        session.expunge(instance)


def _make_new(instance: object, fields: dict[str, Any]) -> None:
    make_transient(instance)
    vars(instance).clear()
    vars(instance).update(fields)
    # A new object's many-to-many rows are saved only if they count as changed.
    state: Any = sa.inspect(instance)
    for relationship in state.mapper.relationships:
        if not relationship.viewonly and relationship.key in fields:
            flag_modified(instance, relationship.key)


def _bring_back(session: Session, instance: Any) -> None:
    state = sa.inspect(instance)
    if state.was_deleted and state.detached:
        key = dict(zip(state.mapper.primary_key, state.identity, strict=True))
        make_transient(instance)
        vars(instance).update({state.mapper.get_property_by_column(each).key: value for each, value in key.items()})
        make_transient_to_detached(instance)
        session.add(instance)
