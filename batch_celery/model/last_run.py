"""What a job knows of its previous run."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from batch_celery.model.params import Params


@dataclass(frozen=True)
class LastRun:
    params: Params
    job_state: Mapping[str, Any]
    """As it was when that run completed."""
    ended_at: datetime
