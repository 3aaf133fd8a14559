"""Starts the next execution of a halted pipeline, once an operator or a restarted job has helped it on."""

from batch_celery.engine import launching
from batch_celery.engine.launching import Launch
from batch_celery.model import codec
from batch_celery.model.params import CheckedParams
from batch_celery.model.status import Status
from batch_celery.pipelines.coordinator.evaluation import HALTED, Evaluation
from batch_celery.pipelines.store.execution_rows import ExecutionRow


def has_halted(last: ExecutionRow) -> bool:
    """Whether the execution failed only because its members need help.

    One that ran under `run` does not count, because its next execution must not be given to the workers.
    """
    return last.status == Status.FAILED and last.runner is None and last.error is not None and last.error.type == HALTED


def relaunch(evaluation: Evaluation, last: ExecutionRow) -> None:
    """Start the next execution. Unlike a restart, it runs no failed member again."""
    params = CheckedParams(codec.loads(last.params), codec.loads(evaluation.instance.params))
    request = Launch(
        last.job_name,
        evaluation.execution.graph,
        params,
        key=evaluation.instance.params_key,
        params_checked=last.params_checked,
        keeps_graph=True,
    )
    evaluation.run.root.execution_id = launching.launch(evaluation.tx, request)
