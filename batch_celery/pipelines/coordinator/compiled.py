"""What the coordinator needs of a `Pipeline`."""

from typing import Protocol

from batch_celery.api.batch import BaseBatch
from batch_celery.model.params import ParamsModel
from batch_celery.pipelines.definition.compiler import Code
from batch_celery.pipelines.definition.plan import Plan


class CompiledPipeline(Protocol):
    name: str
    params: ParamsModel
    plan: Plan
    code: Code

    @property
    def batch(self) -> BaseBatch: ...

    def known_plans(self) -> list[Plan]:
        """The plans of all pipelines of its batch."""

    def watched(self, definition_id: str, plan: Plan) -> set[str]:
        """The names that a stored plan's external dependencies require."""
