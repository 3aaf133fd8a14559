"""A job as it was defined."""

from collections.abc import Sequence

from batch_celery.model.compiler import Compiler
from batch_celery.model.file_params import file_params
from batch_celery.model.flows import FlowNode
from batch_celery.model.graph import Graph
from batch_celery.model.limits import check_name
from batch_celery.model.listeners import check_listeners
from batch_celery.model.params import ParamsModel


class JobDefinition:
    def __init__(
        self,
        name: str,
        flow: FlowNode,
        *,
        params: type | None = None,
        restartable: bool = True,
        listeners: Sequence[object] = (),
    ) -> None:
        self.name = check_name(name, "The name of a job")
        self.listeners = check_listeners(listeners, f"job {name!r}")
        compiled = Compiler(name, flow, self.listeners)
        self.steps = compiled.steps
        self.params = ParamsModel(name, params, file_params(self.steps, compiled.flows[0]))
        self.graph = Graph(
            flows=compiled.flows, steps=compiled.specs, restartable=restartable, params=self.params.describe()
        )
        if self.params.files:
            self.graph["files"] = dict(self.params.files)

    def __repr__(self) -> str:
        return f"<Job {self.name}>"
