"""What became of each form that was sent. It is in the database, so that every Flower process knows."""

import hashlib
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from batch_celery.engine.repository import Repository
from batch_celery.errors import InvalidAction, RepositoryUnavailable
from batch_celery.model import limits
from batch_celery.model.raising import contextmanager
from batch_celery.model.text import redact, storable
from batch_celery.repository.columns import clock, now
from batch_celery.repository.schema import receipts

_BATCH = 500
_LIFETIME = 24 * 3600.0
"""For how many seconds a form can be sent. Its receipt is kept twice as long, so it never outlives that."""
_PATIENCE = 10.0
_LONGEST_TURN = 60.0
"""After this many seconds, a turn is taken to have ended with its process."""


class Receipt(NamedTuple):
    address: str
    """The result, or else the page that the form came from."""
    refusal: str | None = None
    is_settled: bool = True
    """False while the action runs, and for ever if it was cut short."""


def new_token(repository: Repository) -> str:
    with repository.connect_live() as connection:
        return f"{clock(connection).timestamp():.0f}-{uuid.uuid4().hex}"


def claim(repository: Repository, token: str, address: str) -> bool:
    """True for the first request with this token, which alone may act."""
    delete_old(repository)
    with repository.connect_live() as connection:
        if clock(connection).timestamp() - int(token.partition("-")[0]) > _LIFETIME:
            raise InvalidAction("Nothing was done, because this form is over a day old.")
        return _insert(connection, token, address)


@contextmanager
def turn(repository: Repository, address: str) -> Iterator[None]:
    """Let one form at a time act on what `address` shows. Of two that are sent at once, the second is then stale."""
    token, deadline = hashlib.sha256(address.encode()).hexdigest(), time.monotonic() + _PATIENCE
    release = receipts.delete().filter_by(token=token)
    while True:
        with repository.connect_live() as connection:
            if _insert(connection, token, address):
                break
            connection.execute(release.where(receipts.c.created_at < now(-_LONGEST_TURN)))
        if time.monotonic() > deadline:
            raise InvalidAction("Another action on this is still under way. See what it did, and try again.")
        time.sleep(0.05)
    try:
        yield
    finally:
        with suppress(RepositoryUnavailable), repository.connect_live() as connection:
            connection.execute(release)


def _insert(connection: sa.Connection, token: str, address: str) -> bool:
    try:
        connection.execute(receipts.insert().values(token=token, address=address, is_settled=False, created_at=now()))
    except IntegrityError:
        return False
    return True


def settle(repository: Repository, token: str, receipt: Receipt) -> None:
    refusal = receipt.refusal and storable(redact(receipt.refusal), limits.ERROR_CHARACTERS)
    with repository.connect_live() as connection:
        connection.execute(receipts.update().filter_by(token=token), receipt._replace(refusal=refusal)._asdict())


def delete_old(repository: Repository) -> None:
    old = sa.select(receipts.c.token).where(receipts.c.created_at < now(-2 * _LIFETIME)).limit(_BATCH)
    with repository.connect_live() as connection:
        while tokens := connection.scalars(old).all():
            connection.execute(receipts.delete().where(receipts.c.token.in_(tokens)))


def find(repository: Repository, token: str) -> Receipt | None:
    query = sa.select(*(receipts.c[name] for name in Receipt._fields)).filter_by(token=token)
    with repository.connect_live() as connection:
        row = connection.execute(query).first()
    return None if row is None else Receipt(*row)
