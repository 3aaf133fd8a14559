"""Refuses a restart that needs an output file which was removed after the last execution.

The job's own steps may move or delete its output. So a missing file counts only where it is still needed: when its
step has yet to complete, or when a later step looks for it by a pattern.
"""

import os
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Unit, edit_checkpoint
from batch_celery.errors import InputError
from batch_celery.model.paths import is_url
from batch_celery.queries import step_files
from batch_celery.queries.step_files import MISSING, FileRecord
from batch_celery.runtime import context
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.context import claim_of

_CLOCK_TICK = timedelta(milliseconds=10)
"""How far the times of files and of the database may differ through rounding."""


def mark(repository: Repository, unit: Unit, outputs: Sequence[FileRecord], *, accepts: bool) -> None:
    """At a restart, note which of these outputs have gone since the job last worked."""
    # A bucket has no folders whose time would tell when a file went. `check_pattern` does without a mark there.
    if not (outputs := [each for each in outputs if not is_url(each.path)]):
        return
    with repository.read() as connection:
        completed, ended = step_files.last_ends(connection, unit.instance_id, unit.execution_id)
    since = max((completed or ended) + _CLOCK_TICK, ended - _CLOCK_TICK) if ended else None
    for output in outputs:
        was_marked = output.fingerprint.endswith(MISSING)
        is_missing = not (accepts or os.path.exists(output.path))
        if was_marked != (is_missing and (was_marked or _folder_changed(output.path, since))):
            fingerprint = output.fingerprint.partition("/")[0] + ("/" if was_marked else MISSING)
            store_fingerprint(repository, output, fingerprint)


def check_pattern(pattern: str, matches: Callable[[str, str], bool], exists: Callable[[str], bool]) -> None:
    """Fail if the running step's pattern would have found an output that has gone since an earlier execution."""
    if (ctx := context.running.get(None)) is None:
        return
    unit = claim_of(ctx).unit
    with claim_of(ctx).reads.read() as connection:
        if is_url(pattern):
            outputs = step_files.earlier_outputs(connection, unit.instance_id, unit.execution_id)
            if outputs and "accepts_changed_files" in step_files.position_of(connection, unit.root_id):
                return
        else:
            outputs = step_files.missing_outputs(connection, unit.instance_id)
    for output in outputs:
        if matches(pattern, output.path) and not exists(output.path):
            raise refusal(output.path, output.step_name, unit.root_id)


def store_fingerprint(repository: Repository, file: FileRecord, fingerprint: str) -> None:
    """Replace the fingerprint that a completed step stored for a file. Later checks compare with the new one."""

    def edit(text: str) -> str:
        checkpoint = Checkpoint.load(text)
        (checkpoint.outputs if file.is_output else checkpoint.files)[file.path] = fingerprint
        return checkpoint.dump()

    repository.transact(lambda tx: edit_checkpoint(tx.connection, file.unit_id, edit))


def refusal(path: str, step_name: str, root_id: int) -> InputError:
    return InputError(
        f"{path} was written by step {step_name!r}, and is missing now. A restart does not write it again, so its "
        "rows would be lacking. Put it back and restart. Or undo what the job has written and launch with --new, "
        f"which runs every step again. If the file was moved on purpose, run `celery -A APP batch restart {root_id} "
        "--accept-changed-files`, or restart(accept_changed_files=True)."
    )


def _folder_changed(path: str, since: datetime | None) -> bool:
    """Whether the file may have been removed after `since`. A removal sets the time of the nearest folder left."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return since is not None and os.stat(path).st_mtime > since.timestamp()
