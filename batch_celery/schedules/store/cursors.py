"""Cursors: how far each schedule and each backfill has got."""

import json
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum

import sqlalchemy as sa

from batch_celery.api.schedule import Schedule, title
from batch_celery.model.stored import Format
from batch_celery.repository.columns import AnyRow, now, upsert
from batch_celery.schedules.rules import Rules
from batch_celery.schedules.store.tables import cursors, due_times

_VERSIONS = Format("list of a schedule's versions")
_STATE = Format("state of a schedule")


class State(StrEnum):
    ACTIVE = "ACTIVE"
    PAUSED = "PAUSED"
    REMOVED = "REMOVED"
    STOPPED = "STOPPED"
    """Only of a backfill, as is ENDED."""
    ENDED = "ENDED"


@dataclass(frozen=True)
class Cursor:
    id: int
    job_name: str
    name: str
    token: str
    state: State
    rules: Rules
    versions: list[str]
    """Every version that a worker has registered."""
    position: datetime
    """Every due time up to this one has been dealt with."""
    watched_until: datetime
    """Every due time up to this one has met its deadline, or has been reported late."""
    next_due: datetime | None
    problem: str | None
    created_at: datetime

    def __str__(self) -> str:
        return f"Backfill {self.id} of job {self.job_name!r}" if self.token else title(self.job_name, self.name)

    @property
    def errand_name(self) -> str:
        return self.rules.errand_name(self.name)

    @property
    def is_live(self) -> bool:
        return self.state in (State.ACTIVE, State.PAUSED)

    def is_version(self, schedule: Schedule) -> bool:
        """Whether this code is that of the newest worker, so that its `skip` and `params` are the ones in use."""
        rules = Rules.of(schedule)
        return rules == self.rules and self.versions[-1:] == [rules.version(schedule.source)]


def _load(row: AnyRow) -> Cursor:
    decoded = {
        "state": _STATE.choose(row.state, State.__members__),
        "rules": Rules.load(row.rules),
        "versions": _VERSIONS.open(json.loads(row.versions))["seen"],
    }
    return Cursor(**row._asdict() | decoded)


def _versions(seen: list[str]) -> str:
    return json.dumps(_VERSIONS.stamp({"seen": seen}))


def get(connection: sa.Connection, cursor_id: int, *, lock: bool = False) -> Cursor | None:
    query = sa.select(cursors).where(cursors.c.id == cursor_id)
    row = connection.execute(query.with_for_update() if lock else query).first()
    return None if row is None else _load(row)


def find(
    connection: sa.Connection, job_name: str | None = None, *, backfills: bool = False, lock: bool = False
) -> list[Cursor]:
    query = sa.select(cursors.c.id if lock else cursors).order_by(cursors.c.job_name, cursors.c.name, cursors.c.id)
    query = query.where(cursors.c.token != "" if backfills else cursors.c.token == "")
    rows = connection.execute(query if job_name is None else query.where(cursors.c.job_name == job_name)).all()
    # They are locked one by one, since MySQL might lock every row that a search passes.
    found = [get(connection, row.id, lock=True) if lock else _load(row) for row in rows]
    return [cursor for cursor in found if cursor is not None]


def add(
    connection: sa.Connection, job_name: str, name: str, rules: Rules, position: datetime, token: str = ""
) -> Cursor:
    """Add a cursor unless it exists, and lock it."""
    identity = {"job_name": job_name, "name": name, "token": token}
    values = {"state": State.ACTIVE.value, "rules": rules.dump(), "versions": _versions([]), "created_at": now()}
    upsert(connection, cursors, identity, values | {"position": position, "watched_until": position})
    return _load(connection.execute(sa.select(cursors).filter_by(**identity).with_for_update()).one())


def update(connection: sa.Connection, cursor: Cursor, **values: object) -> Cursor:
    stored = dict(values)
    if isinstance(rules := values.get("rules"), Rules):
        stored["rules"] = rules.dump()
    if isinstance(seen := values.get("versions"), list):
        stored["versions"] = _versions(seen)
    if isinstance(state := values.get("state"), State):
        stored["state"] = state.value
    connection.execute(cursors.update().where(cursors.c.id == cursor.id).values(stored))
    return replace(cursor, **values)  # type: ignore[arg-type]


def following(connection: sa.Connection, instance_id: int) -> list[Cursor]:
    """The cursors that have this instance as the run of a due time."""
    ids = sa.select(due_times.c.cursor_id).where(due_times.c.instance_id == instance_id)
    return [_load(row) for row in connection.execute(sa.select(cursors).where(cursors.c.id.in_(ids)))]


def delete(connection: sa.Connection, cursor: Cursor) -> None:
    connection.execute(due_times.delete().where(due_times.c.cursor_id == cursor.id))
    connection.execute(cursors.delete().where(cursors.c.id == cursor.id))
