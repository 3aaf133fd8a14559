"""Runs an evaluation in two passes, so that the user's code never runs under the pipeline's lock.

The first pass is a dry run without the lock. It calls the conditions, parameter functions and validators, and caches
their results. The second pass is the real transaction, which only looks those results up.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.model.status import Status
from batch_celery.pipelines.coordinator.call_cache import CallCache, CallNotCached
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.coordinator.read_only import ReadOnlyEvaluation
from batch_celery.pipelines.rules.environment import MemberError
from batch_celery.pipelines.store import execution_rows

T = TypeVar("T")

Prepare = Callable[[ReadOnlyEvaluation], None]

OVER = (Status.COMPLETED, Status.ABANDONED)
"""The statuses after which a pipeline can never run again."""


def evaluate(
    pipeline: CompiledPipeline,
    pipeline_id: int,
    prepare: Prepare,
    work: Callable[[CallCache, RepositoryTransaction], T],
) -> T:
    """Run `work` in a transaction. `prepare` must give the dry run the same input as `work` gives its evaluation."""
    cache = CallCache()
    while True:
        _dry_run(pipeline, pipeline_id, prepare, cache)
        try:
            with cache.locked():
                return pipeline.batch.repository.transact(partial(work, cache))
        except CallNotCached as missing:
            # The run has changed since the dry run.
            missing.call()


def _dry_run(pipeline: CompiledPipeline, pipeline_id: int, prepare: Prepare, cache: CallCache) -> None:
    # Rows that are read without the lock may not fit together. A real error is raised again in the transaction.
    with pipeline.batch.repository.read() as connection, suppress(Exception):
        last = execution_rows.latest(connection, pipeline_id)
        if last is not None and last.status not in OVER:
            live = last.status in (Status.STARTING, Status.STARTED)
            evaluation = ReadOnlyEvaluation(pipeline, connection, last, cache, live=live)
            prepare(evaluation)
            for member in evaluation.ready():
                with suppress(MemberError):
                    evaluation.environment.user_code.for_launch(member)
