"""What the chunks of one claim share."""

from dataclasses import dataclass
from typing import Any

from batch_celery.model.item_protocols import Reader, Writer
from batch_celery.model.steps import Chunk
from batch_celery.runtime.chunk.fault_policy import FaultPolicy, Phase
from batch_celery.runtime.chunk.idempotency import Keys
from batch_celery.runtime.chunk.pacing import SizeEstimator
from batch_celery.runtime.chunk.repeats import Repeats
from batch_celery.runtime.chunk.written_again import WrittenAgain
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.undo.shared_tables import SharedTables


@dataclass(frozen=True)
class Parts:
    claim: ClaimedUnit
    step: Chunk
    reader: Reader[Any]
    writer: Writer[Any]
    policy: FaultPolicy
    keys: Keys
    repeats: Repeats
    tables: dict[Phase, SharedTables]
    """One for each phase. Otherwise a list that a processor passes from its item to its result would seem shared."""
    sizes: SizeEstimator
    written_again: WrittenAgain
