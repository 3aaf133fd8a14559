"""The news that a pipeline gets in its inbox. Each notice has a job's name and the instance that it comes from."""

from typing import NamedTuple

from batch_celery.model.results import Outcome
from batch_celery.pipelines.rules.records import Submission


class StatusNotice(NamedTuple):
    """An execution of a watched job has ended, been restarted or been abandoned."""

    name: str
    instance_id: int
    execution_id: int
    status: str
    exit_code: str
    lost: bool
    """It failed because its owner was lost."""

    @classmethod
    def of(cls, name: str, instance_id: int, execution_id: int, outcome: Outcome) -> "StatusNotice":
        lost = outcome.error is not None and outcome.error.lost
        return cls(name, instance_id, execution_id, outcome.status.value, outcome.exit_code, lost)


class ChangedNotice(NamedTuple):
    """External dependencies on this name should search again."""

    name: str
    instance_id: int


class SubmitNotice(NamedTuple):
    """A step has submitted a child of this name."""

    name: str
    instance_id: int
    parent_id: int
    submission: Submission
    staged: bool
    """The step has `database=`, so the notice was not written in the step's transaction."""


Notice = StatusNotice | ChangedNotice | SubmitNotice
