"""Before a partitioned step restarts, its reader fits the stored plan to input files that have changed."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from batch_celery.engine import composites
from batch_celery.errors import InputError, StepError
from batch_celery.model import codec, fingerprints
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Reader, StoredPartition
from batch_celery.model.params import Params
from batch_celery.model.partitions import Partitioned, PlannedPartition
from batch_celery.model.steps import Chunk
from batch_celery.queries import step_files
from batch_celery.runtime import ordering
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.chunk.adapters import make_reader
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.remote_files import is_local_path


class _Entry(NamedTuple):
    planned: PlannedPartition
    saved: Checkpoint
    is_completed: bool


def partitions_left(claim: ClaimedUnit, step: Partitioned) -> list[PlannedPartition]:
    """The unfinished partitions of the stored plan, and the completed ones to which rows have been added."""
    with claim.worker.repository.read() as connection:
        stored = composites.stored_partitions(connection, claim.unit)
        accepts_changes = "accepts_changed_files" in step_files.position_of(connection, claim.unit.root_id)
    plan = [_Entry(partition, Checkpoint.load(partition.checkpoint), completed) for partition, completed in stored]
    moved: dict[str, Any] = {}
    if isinstance(step.step, Chunk):
        if not step.merges and any('"part_of":' in codec.dumps(entry.saved.writer) for entry in plan):
            raise StepError(f"Step {step.name!r} began its output with merge=True. Restore that and restart.")
        changed = _changed_files(claim, step.step, plan)
        for group in _groups(plan, changed):
            if not all(entry.is_completed for entry in group):
                moved |= _replan(claim, step.step, group)
            elif not accepts_changes:
                moved |= _replan_completed(claim, step.step, group, changed)
        _check_order(claim, step, plan, moved)
        # Completed partitions keep their old fingerprints. The step itself records those of the files as they are now.
        claim.checkpoint.files |= changed
    left = []
    for partition, saved, is_completed in plan:
        if partition.name in moved:
            saved.reader, saved.files = moved[partition.name], {}
            left.append(partition._replace(checkpoint=saved.dump()))
        elif not is_completed:
            left.append(partition)
    return left


def _replan(claim: ClaimedUnit, step: Chunk, group: list[_Entry], changed: str | None = None) -> Mapping[str, Any]:
    ctx = _context_of(claim, group[0].planned)
    reader = make_reader(step, ctx)
    if changed and type(reader).replan is Reader.replan:
        raise InputError(
            f"{changed} has changed since partition {ctx.partition_name!r} read it. Put it back and restart."
        )
    return reader.replan(ctx, [_as_stored(entry) for entry in group])


def _replan_completed(
    claim: ClaimedUnit, step: Chunk, group: list[_Entry], changed: Collection[str]
) -> Mapping[str, Any]:
    """Replan a group whose partitions have all completed. The user may accept a change to their files instead."""
    if not (paths := sorted({path for entry in group for path in entry.saved.files if path in changed})):
        return _replan(claim, step, group)
    recorded = claim.checkpoint.files
    if all(path in recorded and not _if_changed(claim, step, group[0], path, recorded[path]) for path in paths):
        return {}
    try:
        return _replan(claim, step, group, paths[0])
    except InputError as error:
        raise InputError(
            f"{error} To keep what was loaded and leave the new content unread, run `celery -A APP batch restart "
            f"{claim.unit.root_id} --accept-changed-files`, or restart(accept_changed_files=True)."
        ) from None


def _changed_files(claim: ClaimedUnit, step: Chunk, plan: list[_Entry]) -> dict[str, str]:
    """The present fingerprint of each file that differs from what a completed partition read."""
    read = {file: entry for entry in plan if entry.is_completed for file in entry.saved.files.items()}
    return {path: now for (path, then), entry in read.items() if (now := _if_changed(claim, step, entry, path, then))}


def _if_changed(claim: ClaimedUnit, step: Chunk, entry: _Entry, path: str, fingerprint: str) -> str | None:
    if is_local_path(path):
        return None if fingerprints.holds(path, [fingerprint]) else fingerprints.of_path(path)
    ctx = _context_of(claim, entry.planned)
    return make_reader(step, ctx).changed_file(ctx, path, fingerprint)


def _groups(plan: list[_Entry], changed: Collection[str]) -> Iterator[list[_Entry]]:
    """The groups to replan. Partitions that share a file form one group.

    Any other partition is a group of its own, if it has completed and one of its files has changed.
    """
    by_file = defaultdict(list)
    for entry in plan:
        if span := codec.loads(entry.planned.values).get("file_span"):
            path = span[0] if isinstance(span, list) else span["path"]  # Version 0.1.0 stored a list.
            by_file[path].append(entry)
        elif entry.is_completed and any(path in changed for path in entry.saved.files):
            yield [entry]
    yield from by_file.values()


def _check_order(claim: ClaimedUnit, step: Partitioned, plan: list[_Entry], moved: Collection[str]) -> None:
    """If partitions run in order, refuse rows that were added before rows which are already committed."""
    reopened = None
    for partition, saved, is_completed in plan:
        if reopened and saved.consumed:
            if ordering.decide(step, [reopened], claim.ctx)[0]:
                raise InputError(
                    f"Rows were added to the input of partition {reopened.name!r} of step {step.name!r}, and the later "
                    f"partition {partition.name!r} has already committed rows. This step writes its rows "
                    "in order. Move the added rows to the end of the last file, and restart."
                )
            return
        if is_completed and partition.name in moved:
            reopened = partition


def _as_stored(entry: _Entry) -> StoredPartition:
    return StoredPartition(
        entry.planned.name, codec.loads(entry.planned.values), entry.saved.reader, entry.is_completed
    )


def _context_of(claim: ClaimedUnit, partition: PlannedPartition) -> StepContext:
    """A `ctx` as the partition would have it, because the step may make its reader from `ctx.partition`."""
    ctx = copy.copy(claim.ctx)
    ctx.partition_name, ctx.partition = partition.name, Params(codec.loads(partition.values))
    return ctx
