"""What became of a claim, for the handler that started it."""

from dataclasses import dataclass
from typing import Literal

from batch_celery.engine.units import Unit
from batch_celery.model.results import Counts, Outcome


@dataclass(frozen=True)
class Report:
    unit: Unit
    result: Literal["ended", "opened", "handed over", "lost", "superseded"]
    """"opened" means that the unit waits for partitions, a flow or a child job, or that an extension has run it."""
    counts: Counts
    outcome: Outcome | None = None
    """Set if the unit has ended."""
