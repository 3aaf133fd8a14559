"""Hands the files that a `WaitForFile` found to a later step."""

from collections.abc import Collection, Mapping
from functools import partial

import sqlalchemy as sa

from batch_celery.api.arrivals import inbox, verdicts
from batch_celery.api.arrivals.step import WaitForFile
from batch_celery.engine import loaded_files
from batch_celery.engine.loaded_files import Sighting
from batch_celery.errors import InputError, StepError
from batch_celery.items.files.storage.finding import InputFiles
from batch_celery.items.files.storage.settings import Storage
from batch_celery.model.arrivals import Arrival
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import resolve
from batch_celery.model.step_executions import StepExecution
from batch_celery.repository.schema import Phase
from batch_celery.runtime.context import claim_of


def found_files(step: WaitForFile, ctx: StepContext) -> list[str]:
    """For a reader, it also checks that the files still hold what was found."""
    if (waited := ctx.steps.get(step.name)) is None or "files" not in waited.state:
        raise StepError(
            f"Step {ctx.step_name!r} needs the files of step {step.name!r}, which "
            f"{'has not run' if waited is None else f'ended as {waited.exit_code}'}. "
            "Put it after that step, on the transition for COMPLETED."
        )
    names: list[str] = list(waited.state["files"])
    if _is_reading(ctx):
        _check(step, ctx, waited, set(names))
    return names


def arrival(step: WaitForFile, ctx: StepContext) -> Arrival | None:
    if not _is_reading(ctx) or (waited := ctx.steps.get(step.name)) is None or "files" not in waited.state:
        return None
    found = {entry: [name for name, _, _ in files] for entry, files in waited.state["found"].items()}
    return Arrival(found, partial(_check, step, ctx, waited), waited.id)


def _is_reading(ctx: StepContext) -> bool:
    # A unit that has ended is only being asked about the files that it read.
    unit = claim_of(ctx).unit
    return unit.phase == Phase.RUNNING and unit.kind in ("chunk", "partitioned")


def _check(step: WaitForFile, ctx: StepContext, waited: StepExecution, names: Collection[str]) -> None:
    is_restart = waited.execution_id != ctx.execution_id
    if ctx.partition_name is not None and not is_restart:
        # The plan has checked them all just now, and has fingerprints unless it gave this partition a whole file.
        names = [name for name in ctx.partition.get("own_file", ())[1:] if name in names]
    every = {file[0]: Sighting(*file) for files in waited.state["found"].values() for file in files}
    files, changed = InputFiles([], Storage(storage_options=step.storage_options), ctx), []
    stamps = {name: inbox.stamp_of(files.named(name)) for name in sorted(names)}
    for name, stamp in stamps.items():
        if stamp in (None, every[name].stamp):  # The reader reports a missing file.
            continue
        sighting = inbox.sight(files.named(name), str(stamp))
        if sighting is None or (sighting.digest != every[name].digest and not is_restart):
            raise InputError(
                f"{name} has changed since step {step.name!r} found it, so it may be only partly written. Restart the "
                "job once it is whole. If the sender pauses while writing, raise that step's stable_for."
            )
        changed.append(sighting)
    if is_restart and None not in stamps.values():
        inbox.record(claim_of(ctx), partial(_take_mended, step, ctx, waited.state["step_key"], every, names, changed))


def _take_mended(
    step: WaitForFile,
    ctx: StepContext,
    step_key: str,
    originals: Mapping[str, Sighting],
    names: Collection[str],
    changed: list[Sighting],
    connection: sa.Connection,
) -> None:
    """A restart may read files that were mended. Their new content is then this instance's too."""
    for file in sorted(changed, key=lambda file: file.digest):
        taker = loaded_files.take(connection, claim_of(ctx).unit, step_key, file)
        if taker.step_key != step_key and not resolve(step.allow_loaded, ctx):
            problem = verdicts.taken(ctx.job_name, {file.name: taker}).problem
            raise InputError(f"{problem} Put back the file that step {step.name!r} found, and restart.")
    # An earlier restart may have met another day's file, which its reader refused. That one is still to be loaded.
    kept = {file.digest for file in (*originals.values(), *changed)}
    loaded_files.keep_only(connection, ctx.job_name, step_key, kept, among=names)
    loaded_files.note_seen(connection, ctx.job_name, changed)
