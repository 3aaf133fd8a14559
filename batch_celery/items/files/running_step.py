"""What file writers and partitioners need to know about the running step, beyond what `ctx` shows to users."""

from collections.abc import Container
from contextlib import AbstractContextManager

from sqlalchemy import Connection

from batch_celery.model.context import StepContext
from batch_celery.queries.partition_plans import Plan
from batch_celery.runtime.context import claim_of


class RunningStep:
    def __init__(self, ctx: StepContext) -> None:
        self._claim = claim_of(ctx)

    @property
    def repository_id(self) -> str:
        return self._claim.reads.id

    @property
    def root_id(self) -> int:
        """The outermost execution, if this job is another's child. Otherwise its own."""
        return self._claim.unit.root_id

    @property
    def plan(self) -> Plan:
        unit = self._claim.unit
        return Plan(unit.instance_id, unit.step_name, unit.visit)

    @property
    def has_after_step_listener(self) -> bool:
        return bool(self._claim.hooks("after_step"))

    @property
    def files_read(self) -> Container[str]:
        """The absolute paths of the step's input files."""
        return self._claim.checkpoint.files

    @property
    def partitioned_reader(self) -> object:
        """In a partitioner: the `reader` of the step that is being partitioned, or None if it has none."""
        return getattr(getattr(self._claim.step, "step", None), "reader", None)

    def read_repository(self) -> AbstractContextManager[Connection]:
        return self._claim.reads.read()
