"""The history: who launched, stopped or changed a run, when and why. Each entry commits with the change."""

import getpass
import os
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.errors import InvalidAction
from batch_celery.model import limits
from batch_celery.model.raising import contextmanager
from batch_celery.model.text import redact, storable
from batch_celery.repository.columns import now
from batch_celery.repository.schema import history

LAUNCH = "launch"
RESTART = "restart"
STOP = "stop"
ABANDON = "abandon"

_INSERT = history.insert().values(created_at=now())


class Actor(NamedTuple):
    by: str | None = None
    """None stands for the user of this process."""
    reason: str | None = None


actor: ContextVar[Actor | None] = ContextVar("batch_actor", default=None)
"""Who acts in this thread. One action can lead to many entries, far down in the engine and its extensions."""


@contextmanager
def acting(by: object = None, reason: object = None) -> Iterator[None]:
    """Say who acts inside the block, and why. None keeps what an outer block has said."""
    outer = actor.get() or Actor()
    if by is not None and not str(by).strip():
        raise InvalidAction(f"by= must name who acts, but is {by!r}. Leave it out to record the user of this process.")
    token = actor.set(Actor(_text(by) or outer.by, _text(reason) or outer.reason))
    try:
        yield
    finally:
        actor.reset(token)


def who() -> Actor:
    by, reason = actor.get() or Actor()
    return Actor(by or _user(), reason)


def record(
    tx: RepositoryTransaction,
    action: str,
    job_name: str,
    execution: tuple[int, int] | None = None,
    detail: str | None = None,
) -> None:
    """Add an entry. `execution` is an instance's id and an execution's id, or None for an action on the whole job."""
    tx.connection.execute(_INSERT, _entry(action, job_name, execution, who(), detail))


def record_request(
    tx: RepositoryTransaction, action: str, job_name: str, execution: tuple[int, int], asker: Actor, at: datetime
) -> None:
    """Add an entry for what was asked earlier, unless it is there already. The execution must be locked."""
    same = {"instance_id": execution[0], "execution_id": execution[1], "action": action, "created_at": at}
    if tx.connection.execute(sa.select(history.c.id).filter_by(**same)).first() is None:
        tx.connection.execute(history.insert(), _entry(action, job_name, execution, asker, None) | same)


def _entry(
    action: str, job_name: str, execution: tuple[int, int] | None, asker: Actor, detail: str | None
) -> dict[str, object]:
    instance_id, execution_id = execution or (None, None)
    about = {"job_name": job_name, "instance_id": instance_id, "execution_id": execution_id}
    return {**about, "action": action, "actor": asker.by, "reason": asker.reason, "detail": _text(detail)}


def _text(value: object) -> str | None:
    return None if value is None else storable(redact(str(value).strip()), limits.ERROR_CHARACTERS) or None


def _user() -> str | None:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run under a number that has no name.
        user = f"uid {os.getuid()}"
    person = os.environ.get("SUDO_USER", user)
    return _text(user if person == user else f"{person} as {user}")
