"""The names that `batch_celery.pipelines` exports."""

from batch_celery.pipelines.definition.dependencies import After, AnyOf, External
from batch_celery.pipelines.definition.members import Member, Milestone, Rerun, Submit
from batch_celery.pipelines.definition.profiles import Profile, State
from batch_celery.pipelines.definition.upstream import Upstream
from batch_celery.pipelines.execution import PipelineExecution
from batch_celery.pipelines.pipeline import Pipeline
from batch_celery.pipelines.rules.expansion import UnresolvedDependency
from batch_celery.pipelines.rules.records import DependencyState, MemberState
from batch_celery.pipelines.rules.views import Dependency, MemberExecution
from batch_celery.pipelines.submitting import submit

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
