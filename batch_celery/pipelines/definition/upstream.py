"""What a condition is told about the member or the external run that it checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from batch_celery.model.caching import cached_property
from batch_celery.model.params import Params

if TYPE_CHECKING:
    from batch_celery.api.execution import Execution


@dataclass(frozen=True)
class Upstream:
    """The run that a condition is asked about."""

    name: str
    params: Params
    exit_state: str | None
    _execution: Callable[[], Execution | None] = field(repr=False)

    @cached_property
    def execution(self) -> Execution | None:
        """None for a nested pipeline, a milestone, and a job that has not been launched."""
        return self._execution()

    @property
    def job_state(self) -> Mapping[str, Any]:
        return {} if self.execution is None else self.execution.job_state
