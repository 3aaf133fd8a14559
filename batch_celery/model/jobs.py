"""A job as it was defined."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batch_celery.errors import DefinitionError
from batch_celery.model.caching import cached_property
from batch_celery.model.compiler import Compiler
from batch_celery.model.file_params import file_params, path_params
from batch_celery.model.flows import FlowElement, JobStep
from batch_celery.model.graph import Graph, StepSpec
from batch_celery.model.job_limits import Limit, Limited, check_limits
from batch_celery.model.limits import NO_TIME_LIMIT, check_name
from batch_celery.model.listeners import check_listeners
from batch_celery.model.params import ParamsModel
from batch_celery.model.settings import Duration, seconds


class JobDefinition:
    def __init__(
        self,
        name: str,
        flow: FlowElement,
        *,
        params: type | None = None,
        restartable: bool = True,
        listeners: Sequence[object] = (),
        deadline: Duration | None = None,
        limits: Sequence[Limit] = (),
        last_run_per: str | Sequence[str] | None = None,
    ) -> None:
        self.name = check_name(name, "The name of a job")
        self.listeners = check_listeners(listeners, f"job {name!r}")
        self._deadline = None if deadline is None else _check_deadline(deadline, name)
        self._compiled, self._restartable = Compiler(name, flow, self.listeners), restartable
        self.steps, self.flows = self._compiled.steps, self._compiled.flows
        self.params = ParamsModel(name, params, file_params(self.steps, self.flows[0]), path_params(self.steps))
        self._described = self.params.describe()
        self.limits = check_limits(name, limits, self._described)
        self.last_run_per = None if last_run_per is None else _check_last_run_per(last_run_per, name, self._described)

    @cached_property
    def graph(self) -> Graph:
        """Made on first use. A step from `task_step` reads the app's settings for it, which is too early at import."""
        return self._graph_with(self._compiled.finished_specs())

    @property
    def outline(self) -> Graph:
        """The graph for checks at import. It may lack the options that steps take from the app's settings."""
        return self.graph if "graph" in vars(self) else self._graph_with(self._compiled.specs)

    def children(self) -> Iterable[Limited]:
        """The jobs that it launches and waits for."""
        return [step.job for step in self.steps.values() if isinstance(step, JobStep)]

    def unit_keys(self) -> list[str]:
        """The keys of all the units that this version of the job can run."""
        return [key for step in self.steps.values() for key in step.unit_keys()]

    def version_keys(self) -> list[str]:
        """Further keys for a worker to publish. An extension uses them to tell the versions of its job apart."""
        return []

    def _graph_with(self, steps: dict[str, StepSpec]) -> Graph:
        graph = Graph(flows=self.flows, steps=steps, restartable=self._restartable, params=self._described)
        if self.params.files:
            graph["files"] = dict(self.params.files)
        if self._deadline is not None:
            graph["deadline"] = self._deadline
        if self.limits:
            graph["limits"] = [limit.dump() for limit in self.limits]
        if self.last_run_per:
            graph["last_run_per"] = list(self.last_run_per)
        return graph

    def __repr__(self) -> str:
        return f"<Job {self.name}>"


def _check_last_run_per(per: object, job_name: str, params: Mapping[str, Any] | None) -> tuple[str, ...]:
    names = list(per) if isinstance(per, list | tuple) else [per]
    known = None if params is None else [name for name, field in params.items() if field["identifying"]]
    for name in names:
        if not isinstance(name, str) or (known is not None and name not in known):
            have = "" if known is None else f" It has: {', '.join(known) or 'none'}."
            raise DefinitionError(
                f"Job {job_name!r}: last_run_per= takes names of identifying parameters, but got {name!r:.80}.{have}"
            )
    return tuple(sorted(set(map(str, names))))


def _check_deadline(deadline: Duration, job_name: str) -> float:
    what = f"The deadline of job {job_name!r}, which counts from its launch,"
    if (length := seconds(deadline, what)) > NO_TIME_LIMIT:
        raise DefinitionError(f"{what} is {deadline!r}. Give one of a year at most.")
    return length
