"""What became of a claim, for the handler that started it."""

from dataclasses import dataclass, field
from typing import Literal

from batch_celery.engine.units import Unit
from batch_celery.model.results import Counts, Outcome


@dataclass(frozen=True)
class Report:
    """Error trackers may send its repr. That leaves out the name of the partition, which can hold a password."""

    unit: Unit = field(repr=False)
    result: Literal["ended", "opened", "handed over", "sleeping", "lost", "superseded"]
    """"opened" means that the unit waits for partitions, a flow or a child job, or that an extension has run it."""
    counts: Counts
    outcome: Outcome | None = field(default=None, repr=False)
    """Set if the unit has ended."""
    error: BaseException | None = None
    """The exception that failed the unit in this claim, as `shown_errors.shown` gives it."""
