"""Dependencies between jobs. docs/pipelines.md describes them.

The rules (`rules`, `gates`, `verdicts`, `growth`, `children`, `triggers`, `inputs`, `deadlocks`, `revising`) are pure
and work on a `ledger`. A `draft` applies them in memory, and a `turn` does the same in a transaction that stores it.
"""

from batch_celery.pipelines.dependencies import After, AnyOf, External
from batch_celery.pipelines.execution import PipelineExecution
from batch_celery.pipelines.growth import UnresolvedDependency
from batch_celery.pipelines.ledger import DependencyState, MemberState
from batch_celery.pipelines.members import Member, Milestone, Rerun, Submit
from batch_celery.pipelines.pipeline import Pipeline
from batch_celery.pipelines.profiles import Profile, State
from batch_celery.pipelines.submitting import submit
from batch_celery.pipelines.views import Dependency, MemberExecution
from batch_celery.pipelines.world import Upstream

__all__ = [
    "After",
    "AnyOf",
    "Dependency",
    "DependencyState",
    "External",
    "Member",
    "MemberExecution",
    "MemberState",
    "Milestone",
    "Pipeline",
    "PipelineExecution",
    "Profile",
    "Rerun",
    "State",
    "Submit",
    "UnresolvedDependency",
    "Upstream",
    "submit",
]
