"""Django's ORM as a participant in the step's transaction."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_save

from batch_celery.django.orm import probe, threads
from batch_celery.django.orm.joined import AtomicState, Joined
from batch_celery.django.orm.outside import Outside
from batch_celery.django.orm.patches import Patches, connected, wrapped
from batch_celery.django.orm.sessions import Session
from batch_celery.runtime.transaction.participant import Participant
from batch_celery.runtime.transaction.step_transaction import StepTransaction


class _Running(threading.local):
    participant: "DjangoParticipant | None" = None


_running = _Running()
_patches = Patches(
    lambda: [
        wrapped(threading.Thread, "start", threads.noting_starter),
        connected(connection_created, threads.watch),
        connected(pre_save, _note_new_instance),
    ]
)


def has_joined(alias: str) -> bool:
    """Whether the alias's SQL is part of the transaction of the step that this thread is running."""
    wrapper: Any = connections[alias]
    if isinstance(wrapper, _Undecided):
        wrapper.batch_participant.decide(wrapper)
    return isinstance(wrapper, Joined)


class DjangoParticipant(Participant):
    def __init__(self, transaction: StepTransaction) -> None:
        self.transaction = transaction
        self.state = AtomicState(transaction)
        self.verdicts: dict[str, Session | str] = {}
        """For each alias that was used: what `probe.examine` has said."""
        self.is_active = False
        self._wrappers: list[tuple[Any, type]] = []
        """Each with its own class."""
        self.callers_blocks: dict[str, int] = {}
        """For each alias that was connected before the step: how many atomic() blocks were open."""
        self._added_hooks: list[tuple[Any, object]] = []
        self._has_callbacks = False
        # A step may call job.run, whose steps then run in the same thread.
        self._outer, _running.participant = _running.participant, self
        self.thread = threading.get_ident()
        threads.working_for.set(self)
        self._resumes_outer = self._outer is not None and self._outer.is_active
        if self._outer is not None:
            self._outer.suspend()
        for alias in connections if transaction.transactional else ():
            with suppress(ImproperlyConfigured):  # Its driver is missing, which matters only if the step uses it.
                wrapper = connections[alias]
                self._wrappers.append((wrapper, type(wrapper)))
                if wrapper.connection is not None:
                    self.callers_blocks[alias] = len(wrapper.atomic_blocks)
        _patches.acquire()
        self.resume()

    def decide(self, wrapper: Any) -> None:
        """Find out whether an alias is the step's database. That may take a connection, so it waits for first use."""
        self.suspend()
        try:
            verdict = self.verdicts[wrapper.alias] = probe.examine(wrapper, self.transaction.database)
        finally:
            self.resume()
        # Receivers of connection_created add these. They have not run for a wrapper that has never connected.
        if isinstance(verdict, Session) and not wrapper.execute_wrappers:
            wrapper.execute_wrappers += verdict.execute_wrappers
            self._added_hooks += [(wrapper, hook) for hook in verdict.execute_wrappers]

    def on_commit(self, callback: Callable[[], object]) -> None:
        self._has_callbacks = True
        self.transaction.on_commit(callback)

    def flush(self) -> None:
        self.state.check()

    def undo(self) -> None:
        self.state.needs_rollback = False
        # Django would go on using a connection of its own that has died, so every retry would fail.
        self._tidy(lambda wrapper: bool(wrapper.errors_occurred))

    def after_commit(self) -> None:
        self.state.note_transaction_ended()
        # Callbacks use Django's own connections. Those sit idle during the step, so a server may have closed them.
        for wrapper, _ in self._wrappers if self._has_callbacks else ():
            with suppress(Error):
                if wrapper.connection is not None and not wrapper.in_atomic_block and not wrapper.is_usable():
                    wrapper.close()
        self._has_callbacks = False

    def after_rollback(self) -> None:
        self.state.note_transaction_ended()

    def suspend(self) -> None:
        self.is_active = False
        for wrapper, own in self._wrappers:
            wrapper.__class__ = own

    def resume(self) -> None:
        self.is_active = self.transaction.transactional
        for wrapper, own in self._wrappers:
            verdict = self.verdicts.get(wrapper.alias)
            mixin: type = _Undecided if verdict is None else Joined if isinstance(verdict, Session) else Outside
            wrapper.batch_participant, wrapper.__class__ = self, _subclass(own, mixin)

    def close(self) -> None:
        _patches.release()
        self.suspend()
        # Under job.run, no signal of Celery's or Django's closes what the step has opened.
        self._tidy(lambda wrapper: wrapper.alias not in self.callers_blocks)
        for wrapper, hook in self._added_hooks:
            with suppress(ValueError):
                wrapper.execute_wrappers.remove(hook)
        for wrapper, _ in self._wrappers:
            vars(wrapper).pop("batch_participant", None)
        _running.participant = self._outer
        threads.working_for.set(self._outer)
        if self._outer is not None and self._resumes_outer:
            self._outer.resume()

    def _tidy(self, is_wanted: Callable[[Any], bool]) -> None:
        """Close Django's own connections if they are dead, or older than CONN_MAX_AGE."""
        for wrapper, _ in self._wrappers:
            if not isinstance(wrapper, Joined | _Undecided) and not wrapper.in_atomic_block and is_wanted(wrapper):
                with suppress(Error):
                    wrapper.close_if_unusable_or_obsolete()


class _Undecided:
    """A wrapper that the step has not used yet. Whatever `Joined` would answer differently makes it decide."""

    batch_participant: DjangoParticipant

    def close(self) -> None:
        """The step has opened nothing."""

    close_if_unusable_or_obsolete = close


def _deciding(name: str) -> property:
    def get(wrapper: _Undecided) -> object:
        wrapper.batch_participant.decide(wrapper)
        return getattr(wrapper, name)

    def put(wrapper: _Undecided, value: object) -> None:
        wrapper.batch_participant.decide(wrapper)
        setattr(wrapper, name, value)

    return property(get, put)


for _name in vars(Joined).keys() - vars(_Undecided).keys():
    if not _name.startswith("__"):
        setattr(_Undecided, _name, _deciding(_name))


@cache
def _subclass(own: type, mixin: type) -> type:
    def copy(wrapper: Any, alias: str | None = None) -> object:
        return own(wrapper.settings_dict, wrapper.alias).copy(alias)

    return type(own.__name__, (mixin, own), {"__module__": own.__module__, "copy": copy})


def _note_new_instance(instance: Any, using: str, **rest: object) -> None:
    """If a skip or a retry undoes the INSERT, make the instance new again. Its key may be given to another row."""
    participant = _running.participant
    if participant and participant.transaction.scopes.is_on and instance._state.adding and has_joined(using):
        keys = {each.attname: getattr(instance, each.attname) for each in _key_fields(instance._meta)}
        participant.transaction.on_undo(partial(_make_new, weakref.ref(instance), keys, instance._state.db))


@cache
def _key_fields(options: Any) -> list[Any]:
    return [field for field in options.concrete_fields if field.primary_key]


def _make_new(reference: Callable[[], Any], keys: dict[str, object], alias: str | None) -> None:
    if (instance := reference()) is not None:
        vars(instance).update(keys)
        instance._state.adding, instance._state.db = True, alias
