"""Refuses Django's writes from a thread that works for a step. They would commit apart from the checkpoint.

Django gives each thread its own connections. Python does not record who started a thread, so `Thread.start` is wrapped
to note it while a step runs. Async code needs no such note, because `sync_to_async` passes its context on.
"""

import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from batch_celery.django.orm.outside import is_refused_write
from batch_celery.runtime.transaction.beside import beside, close_with_thread, refusal

working_for: ContextVar[Any] = ContextVar("batch_django_step", default=None)
"""The participant of the running step."""

_starters: weakref.WeakKeyDictionary[threading.Thread, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def _served_step() -> Any:
    """The participant of a step that runs in another thread, and that this thread works for."""
    starter = _starters.get(threading.current_thread())
    participant: Any = working_for.get() or (starter and starter())
    if not participant:
        return None
    # The calls of a ForEach go on during its commits, when the participant is not active.
    is_active = participant.is_active or beside.get() is participant.transaction
    return participant if is_active and participant.thread != threading.get_ident() else None


def noting_starter(start: Callable[..., None]) -> Callable[..., None]:
    """Wraps `Thread.start`."""

    @wraps(start)
    def start_and_note(thread: threading.Thread, *arguments: Any, **options: Any) -> None:
        participant = _served_step() or working_for.get()
        if participant is not None and participant.is_active:
            _starters[thread] = weakref.ref(participant)
        start(thread, *arguments, **options)

    return start_and_note


def _refuse_writes(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
    participant, wrapper = _served_step(), context["connection"]
    is_checked = participant is not None and not participant.transaction.may_write_elsewhere
    if is_checked and is_refused_write(sql, wrapper.connection):
        if (transaction := beside.get()) is not None:
            remedy = "Return what is to be saved, and save it in the step's writer."
            raise refusal(transaction.step, f"wrote to Django's database {wrapper.alias!r}", remedy)
        raise participant.transaction.refuse(
            f"wrote to Django's database {wrapper.alias!r} from another thread, which is outside its transaction. A "
            "retry or a restart could write the same rows twice. Have the thread return its results, and save them in "
            "the step's own thread. Call async code through async_to_sync. Or use a tasklet with transactional=False."
        )
    return execute(sql, params, many, context)


def watch(connection: Any, **rest: object) -> None:
    """Receives `connection_created`."""
    if beside.get() is not None:
        close_with_thread(connection.close)
    if _served_step() is not None and _refuse_writes not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _refuse_writes)  # Django removes the app's own from the end.
