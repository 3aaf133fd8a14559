"""Asks a step's own reader or writer about a file that is no local path. Only they know how to reach it."""

import os
import re
from contextlib import closing
from dataclasses import replace
from functools import partial

from batch_celery.engine import composites
from batch_celery.engine.units import Unit, get_unit
from batch_celery.errors import StorageUnavailable
from batch_celery.model.item_protocols import Reader, Writer
from batch_celery.model.params import Params
from batch_celery.model.partitions import Partitioned
from batch_celery.model.results import describe
from batch_celery.model.steps import Chunk
from batch_celery.queries import execution_records
from batch_celery.queries.step_files import FileRecord
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.chunk.adapters import make_reader
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.context import ClaimContext
from batch_celery.runtime.worker_context import WorkerContext


def is_local_path(name: str) -> bool:
    """False for a URL, an open file and a file in a zip."""
    return os.path.isabs(name) and (os.path.isfile(name) or not re.search(r"(?i)\.zip/", name))


def fingerprint_if_changed(worker: WorkerContext, asking: Unit, params: Params, file: FileRecord) -> str | None:
    """None too if this worker lacks the step's code. `params` are those of the unit that is `asking`."""
    job, repository = worker.jobs.get(file.job_name), worker.repository
    step = None if job is None else job.steps.get(file.step_name)
    chunk = step.step if isinstance(step, Partitioned) else step
    if job is None or not isinstance(chunk, Chunk):
        return None
    with repository.read() as connection:
        unit = get_unit(connection, file.unit_id)
        if isinstance(step, Partitioned) and unit.partition_name is None and not file.is_output:
            for each, _ in composites.stored_partitions(connection, unit):
                if file.path in Checkpoint.load(each.checkpoint).files:
                    unit = replace(unit, partition_name=each.name, partition_values=each.values)
    if unit.instance_id != asking.instance_id:
        params = job.params.restore(execution_records.get(repository, file.execution_id).params)
    # The path may depend on `ctx`, so it gets the one that its step had. This claim commits nothing.
    with closing(ClaimedUnit(worker, unit, job, partial(ClaimContext, params=params), stop_asked=False)) as claim:
        try:
            files = chunk.writer if file.is_output else make_reader(chunk, claim.ctx)
            if isinstance(files, Reader | Writer):
                return files.changed_file(claim.ctx, file.path, file.fingerprint)
        except StorageUnavailable:
            raise
        except Exception as error:
            # As on a disk, it may have been archived. The user's code that opens it can then raise anything.
            claim.ctx.log.warning("Cannot check whether %s has changed: %s", file.path, describe(error))
        finally:
            claim.roll_back()
    return None
