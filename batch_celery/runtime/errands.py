"""Running a claimed errand."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batch_celery.engine import errands
from batch_celery.engine.units import Unit
from batch_celery.errors import DefinitionError, Superseded
from batch_celery.model.results import COMPLETED, Counts, Failure, Outcome, describe
from batch_celery.model.settings import LOCAL
from batch_celery.model.shown_errors import shown
from batch_celery.runtime.report import Report
from batch_celery.runtime.worker_context import WorkerContext

log = logging.getLogger("batch_celery")


def run(worker: WorkerContext, unit: Unit) -> Report:
    try:
        _find(worker, unit)()
    except BaseException as error:
        if isinstance(error, Superseded) or worker.is_shutdown(error):
            raise
        return fail(worker, unit, error)
    with suppress(Superseded):  # It has finished itself, or another owner has it.
        worker.repository.transact(partial(errands.finish, unit=unit))
    return Report(unit, "ended", Counts(), COMPLETED)


def fail(worker: WorkerContext, unit: Unit, error: BaseException) -> Report:
    error = shown(error)
    # Error trackers make an event of each ERROR. On a worker, the task's failure is that event.
    level = logging.ERROR if unit.handler == LOCAL else logging.WARNING
    log.log(level, "%s failed, and will be tried again: %s", str(unit), describe(error))
    with suppress(Superseded):
        worker.repository.transact(partial(errands.repeat, unit=unit))
    return Report(unit, "ended", Counts(), Outcome.failed(Failure.of(error, unit.step_name)), error)


def _find(worker: WorkerContext, unit: Unit) -> Callable[[], None]:
    for extension in worker.repository.extensions:
        if errand := extension.errands(worker.jobs[unit.job_name]).get(unit.step_name):
            return partial(errand.run, worker.repository, unit)
    raise DefinitionError(f"This process on {unit.node_name} has no code for {unit}, so it leaves that to another.")
