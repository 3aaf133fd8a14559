"""The names that `batch_celery` exports."""

from batch_celery.api.arrivals.step import WaitForFile
from batch_celery.api.execution import Execution
from batch_celery.api.job import Job
from batch_celery.api.task_step import task_step
from batch_celery.batch import Batch
from batch_celery.errors import (
    AlreadyComplete,
    AlreadyRunning,
    BatchError,
    ConfigurationError,
    DefinitionChanged,
    DefinitionError,
    InputError,
    InvalidAction,
    InvalidParameters,
    LaunchRefused,
    NotFound,
    NotRestartable,
    NotStorable,
    RepositoryUnavailable,
    SchemaMismatch,
    SkipLimitExceeded,
    StateConflict,
    StepError,
    StorageUnavailable,
    Superseded,
    TransactionEnded,
    WaitTimeout,
)
from batch_celery.model.context import StepContext
from batch_celery.model.flows import Flow, FlowStep, JobStep, Split, end, fail, stop
from batch_celery.model.for_each import ForEach
from batch_celery.model.item_protocols import BadRecord, Param
from batch_celery.model.job_limits import Limit
from batch_celery.model.last_run import LastRun
from batch_celery.model.listeners import Listener
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.model.params import NotIdentifying, Params
from batch_celery.model.partitions import Partition, Partitioned, fixed_nodes, least_loaded, round_robin
from batch_celery.model.policies import Retry, Skip
from batch_celery.model.rates import Rate
from batch_celery.model.results import Counts, Failure, Outcome, SkipExport, SkippedItem
from batch_celery.model.status import Status
from batch_celery.model.step_executions import StepExecution
from batch_celery.model.steps import REPEAT, Chunk, Decider, Step, Tasklet, decider, tasklet
from batch_celery.model.waits import Wait
from batch_celery.queries.history_entries import HistoryEntry
from batch_celery.runtime.context import current_step

__all__ = [
    "REPEAT",
    "AlreadyComplete",
    "AlreadyRunning",
    "BadRecord",
    "Batch",
    "BatchError",
    "Chunk",
    "ConfigurationError",
    "Counts",
    "Decider",
    "DefinitionChanged",
    "DefinitionError",
    "Execution",
    "Failure",
    "Flow",
    "FlowStep",
    "ForEach",
    "HistoryEntry",
    "InputError",
    "InvalidAction",
    "InvalidParameters",
    "Job",
    "JobStep",
    "LastRun",
    "LaunchRefused",
    "Limit",
    "Listener",
    "Node",
    "NodeStatus",
    "NotFound",
    "NotIdentifying",
    "NotRestartable",
    "NotStorable",
    "Outcome",
    "Param",
    "Params",
    "Partition",
    "Partitioned",
    "Rate",
    "RepositoryUnavailable",
    "Retry",
    "SchemaMismatch",
    "Skip",
    "SkipExport",
    "SkipLimitExceeded",
    "SkippedItem",
    "Split",
    "StateConflict",
    "Status",
    "Step",
    "StepContext",
    "StepError",
    "StepExecution",
    "StorageUnavailable",
    "Superseded",
    "Tasklet",
    "TransactionEnded",
    "Wait",
    "WaitForFile",
    "WaitTimeout",
    "current_step",
    "decider",
    "end",
    "fail",
    "fixed_nodes",
    "least_loaded",
    "round_robin",
    "stop",
    "task_step",
    "tasklet",
]
