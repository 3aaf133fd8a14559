"""What `execution.steps` gives."""

from typing import SupportsIndex, overload

from batch_celery.model.step_executions import StepExecution


class Steps(list[StepExecution]):
    """Step executions in starting order. A name gives the latest one of that step: `execution.steps["load"]`."""

    @overload
    def __getitem__(self, key: str | SupportsIndex) -> StepExecution: ...

    @overload
    def __getitem__(self, key: slice) -> list[StepExecution]: ...

    def __getitem__(self, key: str | SupportsIndex | slice) -> StepExecution | list[StepExecution]:
        if not isinstance(key, str):
            return super().__getitem__(key)
        for step in reversed(self):
            if step.name == key:
                return step
        raise KeyError(f"This execution has not run a step named {key!r}; it has run {[step.name for step in self]}.")

    def __contains__(self, key: object) -> bool:
        return any(step.name == key for step in self) if isinstance(key, str) else super().__contains__(key)
