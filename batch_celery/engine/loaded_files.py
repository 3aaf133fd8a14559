"""Which content each job has taken to load, so that no other instance loads it again.

A purge leaves these rows, as it leaves the instance's. Otherwise an old file in an inbox would be loaded a second time.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.engine.launching import latest_execution
from batch_celery.engine.units import Unit
from batch_celery.model.status import Status
from batch_celery.model.text import storable
from batch_celery.repository.columns import AnyRow, now, upsert
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import instances, loaded_files, seen_files

_AT_ONCE = 500
_NAME_CHARACTERS = 2_000


class Sighting(NamedTuple):
    """A file as it was at one moment."""

    name: str
    stamp: str
    """Changes with every write."""
    digest: str
    """Of the content."""


class Taker(NamedTuple):
    """The step that took some content, and how its instance stands now."""

    name: str
    """The name that the file had then."""
    instance_id: int
    step_key: str
    execution_id: int | None
    """None once it is purged."""
    status: Status


def key_of(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:40]


def known_digests(connection: sa.Connection, job_name: str, stamps: dict[str, str]) -> dict[str, str]:
    """Of files with these stamps by name, those that the job has dealt with before, and that are unchanged since."""
    names = {key_of(name): name for name in stamps}
    rows = _select(connection, seen_files.c.name_key, job_name, list(names))
    return {names[row.name_key]: row.digest for row in rows if row.stamp == stamps[names[row.name_key]]}


def note_seen(connection: sa.Connection, job_name: str, files: Iterable[Sighting]) -> None:
    for file in sorted(files):
        values = {"stamp": file.stamp, "digest": file.digest}
        upsert(connection, seen_files, {"job_name": job_name, "name_key": key_of(file.name)}, values, **values)


def takers(connection: sa.Connection, job_name: str, digests: Iterable[str]) -> dict[str, Taker]:
    rows = _select(connection, loaded_files.c.digest, job_name, list(digests))
    standing = {instance_id: _standing(connection, instance_id) for instance_id in {row.instance_id for row in rows}}
    return {row.digest: Taker(row.name, row.instance_id, row.step_key, *standing[row.instance_id]) for row in rows}


def take(connection: sa.Connection, unit: Unit, step_key: str, file: Sighting) -> Taker:
    """Take content unless another instance has, and return who has it now. An abandoned instance gives it up.

    The row stays locked, so of two instances at once only one gets it. Take several in the order of their digests.
    """
    key = {"job_name": unit.job_name, "digest": file.digest}
    name = _stored_name(file.name)
    mine = {"name": name, "instance_id": unit.instance_id, "step_key": step_key, "taken_at": now()}
    upsert(connection, loaded_files, key, mine)
    taker = takers(connection, unit.job_name, [file.digest])[file.digest]
    if taker.status is not Status.ABANDONED:
        return taker
    connection.execute(loaded_files.update().filter_by(**key).values(mine))
    return Taker(name, unit.instance_id, step_key, unit.execution_id, Status.STARTED)


def keep_only(
    connection: sa.Connection, job_name: str, step_key: str, digests: set[str], among: Iterable[str] | None = None
) -> None:
    """Give back whatever else a step has taken, or has taken from the files with the names `among`."""
    own = {"job_name": job_name, "step_key": step_key}
    names = None if among is None else set(map(_stored_name, among))
    rows = connection.execute(sa.select(loaded_files.c.digest, loaded_files.c.name).filter_by(**own))
    for digest in sorted({row.digest for row in rows if names is None or row.name in names} - digests):
        connection.execute(loaded_files.delete().filter_by(**own, digest=digest))


def _stored_name(name: str) -> str:
    return storable(name, _NAME_CHARACTERS).encode("ascii", "backslashreplace").decode()


def _standing(connection: sa.Connection, instance_id: int) -> tuple[int | None, Status]:
    if (last := latest_execution(connection, instance_id)) is not None:
        return last.id, load_status(last.status)
    # A purge deletes an instance that was forced to be new. It may have completed, so that is the safe guess.
    purged_as = connection.scalar(sa.select(instances.c.purged_as).filter_by(id=instance_id))
    return None, Status.ABANDONED if purged_as not in (None, Status.COMPLETED) else Status.COMPLETED


def _select(connection: sa.Connection, key: sa.Column[str], job_name: str, values: Sequence[str]) -> list[AnyRow]:
    query = key.table.select().where(key.table.c.job_name == job_name)
    pages = (values[start : start + _AT_ONCE] for start in range(0, len(values), _AT_ONCE))
    return [row for page in pages for row in connection.execute(query.where(key.in_(page)))]
