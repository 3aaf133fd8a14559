"""The table through which `batch://` carries Celery's events and remote control. Its rows are short-lived."""

import time
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.repository import schema
from batch_celery.repository.columns import ID, LONG_TEXT, TABLE_OPTIONS, Timestamp, now
from batch_celery.repository.storage import Storage

EVENT = "event"
COMMAND = "command"
REPLY = "reply"
MONITOR = "monitor"
"""An empty row that says: someone is reading events."""

KEEP = 60.0
"""For how many seconds a row stays."""

CHANNELS = {EVENT: "batch_events", COMMAND: "batch_commands", MONITOR: "batch_commands"}
"""The channel on which a topic's rows are announced. Replies have none: the wait for one is short, so it polls."""

_MAX_GAPS = 100
_PAGE = 200

table = sa.Table(
    "batch_event",
    schema.metadata,
    sa.Column("id", ID, primary_key=True),
    sa.Column("topic", sa.String(16), nullable=False),
    sa.Column("created_at", Timestamp, nullable=False),
    sa.Column("messages", LONG_TEXT, nullable=False),
    sa.Index("batch_event_by_topic", "topic", "created_at"),
    info={"live": True},
    **TABLE_OPTIONS,
)


def append(storage: Storage, topic: str, messages: str) -> None:
    statement = table.insert().values(topic=topic, created_at=now(), messages=messages)
    if topic in CHANNELS:
        statement = storage.live.dialect.with_notification(statement, CHANNELS[topic])
    with storage.connect_live() as connection:
        connection.execute(statement)


def prune(storage: Storage) -> None:
    with storage.connect_live() as connection:
        connection.execute(table.delete().where(table.c.created_at < now(-KEEP)))


def monitor_age(storage: Storage) -> float | None:
    """How many seconds ago a monitor last announced itself."""
    query = sa.select(sa.func.max(table.c.created_at), now()).where(table.c.topic == MONITOR)
    with storage.connect_live() as connection:
        announced, moment = connection.execute(query).one()
    return None if announced is None else float((moment - announced).total_seconds())


class _Gap(NamedTuple):
    first: int
    last: int
    noticed: float


class Tail:
    """Reads each row once, starting with those written after the monotonic time `since`.

    Ids are handed out before the commit, so a row with a lower id can appear later. Each gap in the ids is therefore
    read again, for as long as rows are kept.
    """

    def __init__(self, storage: Storage, since: float) -> None:
        self.storage = storage
        self.behind = False
        """Whether the last read left rows for the next."""
        self._gaps: list[_Gap] = []
        with storage.connect_live() as connection:
            older = table.c.created_at < now(since - time.monotonic())
            self._last: int = connection.scalar(sa.select(sa.func.max(table.c.id)).where(older)) or 0

    def read(self, topics: Collection[str]) -> list[tuple[str, str]]:
        """The topic and messages of each new row in `topics`."""
        moment = time.monotonic()
        unseen = sa.or_(table.c.id > self._last, *(table.c.id.between(gap.first, gap.last) for gap in self._gaps))
        # Other topics' ids are read too, or they would look like gaps.
        wanted = sa.case((table.c.topic.in_(sorted(topics)), table.c.messages))
        query = sa.select(table.c.id, table.c.topic, wanted).where(unseen).order_by(table.c.id).limit(_PAGE)
        with self.storage.connect_live() as connection:
            rows = connection.execute(query).all()
        for row in rows:
            self._saw(row.id, moment)
        self._gaps = [gap for gap in self._gaps if moment - gap.noticed < KEEP][-_MAX_GAPS:]
        self.behind = len(rows) == _PAGE
        return [(topic, messages) for _, topic, messages in rows if messages is not None]

    def _saw(self, row_id: int, moment: float) -> None:
        if row_id > self._last:
            if row_id > self._last + 1:
                self._gaps.append(_Gap(self._last + 1, row_id - 1, moment))
            self._last = row_id
            return
        halves = (
            half
            for gap in self._gaps
            for half in (gap._replace(last=min(gap.last, row_id - 1)), gap._replace(first=max(gap.first, row_id + 1)))
        )
        self._gaps = [half for half in halves if half.first <= half.last]
