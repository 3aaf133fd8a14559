"""The files at the path of a `WaitForFile`, and the job's records of them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from batch_celery.api.arrivals.step import WaitForFile
from batch_celery.engine import commits
from batch_celery.engine.loaded_files import Sighting, key_of
from batch_celery.errors import InputError, StepError
from batch_celery.items.files.storage.base import InputFile
from batch_celery.items.files.storage.finding import InputFiles
from batch_celery.items.files.storage.settings import Storage
from batch_celery.items.files.storage.unpacking import content_digest
from batch_celery.model.context import StepContext
from batch_celery.model.paths import absolute, is_paths, is_url
from batch_celery.model.urls import Url
from batch_celery.runtime.claim import ClaimedUnit

T = TypeVar("T")


class Entry(NamedTuple):
    """One path or pattern."""

    shown: str
    files: InputFiles


def entries(step: WaitForFile, given: object, ctx: StepContext) -> list[Entry]:
    if not (given and is_paths(given)):
        raise StepError(f"Step {step.name!r} needs a path, a URL, a pattern or a list of those, but got {given!r:.80}.")
    storage = Storage(storage_options=step.storage_options, within=step.within)
    found = []
    for each in given if isinstance(given, list | tuple) else [given]:
        path = str(each)
        found.append(Entry(str(Url.parse(path)) if is_url(path) else absolute(path), InputFiles(path, storage, ctx)))
        if found[-1].files.needs_more_than_names():
            raise StepError(
                f"Step {step.name!r} stores the names of the files that it finds, so the URL {found[-1].shown} cannot "
                "hold a password or a query. Put credentials into storage_options=, here and in the reader."
            )
    return found


def stamp_of(file: InputFile) -> str | None:
    """None if it is missing. Where a server gives no sign of a change, only the content shows one."""
    if (stat := file.stat()) is None:
        return None
    return key_of(f"{stat.size} {stat.stamp}") if stat.stamp else digest_of(file)


def digest_of(file: InputFile) -> str:
    with file.open() as opened:
        return content_digest(opened)


def sight(file: InputFile, stamp: str) -> Sighting | None:
    """Read a file to its end. None if it has changed or gone meanwhile."""
    try:
        digest = digest_of(file)
    except InputError:
        if stamp_of(file) == stamp:
            raise
        return None
    return Sighting(file.name, stamp, digest) if stamp_of(file) == stamp else None


def record(claim: ClaimedUnit, work: Callable[[sa.Connection], T]) -> T:
    """Write to the repository at once, even if the step has a database of its own. `work` must be safe to repeat."""
    repository, transaction = claim.worker.repository, claim.transaction

    def as_owner(connection: sa.Connection) -> T:
        commits.check_owner(connection, claim.unit)
        return work(connection)

    # A listener may have begun the step's transaction, which then holds SQLite's only write lock.
    if repository.main.dialect.has_one_writer and transaction.database is repository.main and transaction.has_begun:
        return as_owner(transaction.connection)
    return repository.transact(lambda tx: as_owner(tx.connection))
