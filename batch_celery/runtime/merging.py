"""Once all partitions have completed, their writer may join what they wrote into one output."""

import copy
from collections.abc import Iterator
from contextlib import closing

from batch_celery.engine import composites
from batch_celery.model.item_protocols import Writer
from batch_celery.model.partitions import Partitioned
from batch_celery.model.raising import contextmanager
from batch_celery.model.results import Counts
from batch_celery.model.steps import Chunk
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.claim import ClaimedUnit


@contextmanager
def merged_output(claim: ClaimedUnit, step: Partitioned) -> Iterator[None]:
    """Publish the output, and remove its parts after the block. If that fails, a restart may still add to them."""
    writer = step.step.writer if isinstance(step.step, Chunk) else None
    if not (isinstance(writer, Writer) and writer.merges):
        yield
        return
    with claim.worker.repository.read() as connection:
        stored = composites.stored_partitions(connection, claim.unit)
    parts = {partition.name: Checkpoint.load(partition.checkpoint).writer for partition, _ in stored}
    with closing(writer := copy.copy(writer)):
        claim.checkpoint.writer = writer.merge_parts(claim.ctx, parts, claim.checkpoint.writer)
        claim.checkpoint.outputs |= writer.files_written()
    claim.commit(Counts())  # From here on, the next owner does not need the parts.
    yield
    writer.remove_parts()
