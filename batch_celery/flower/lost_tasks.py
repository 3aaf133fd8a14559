"""Ends the tasks of a dead worker in Flower's own list. Only that worker would have sent the event that does."""

import asyncio
import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from celery import states
from celery.events.state import State
from celery.exceptions import WorkerLostError
from tornado.ioloop import PeriodicCallback

from batch_celery.api.batch import BaseBatch
from batch_celery.errors import BatchError
from batch_celery.queries import lost_units

log = logging.getLogger("batch_celery")

_MILLISECONDS = 5_000
_ARGUMENTS = re.compile(r"\(execution=([0-9]{1,18})[,)]")
"""As `dispatch.messages.labels` writes them."""
_EXCEPTION = repr(WorkerLostError("Its worker has gone silent. The Batch tab says what became of the step."))
_thread = ThreadPoolExecutor(1, "batch-lost-tasks")


def watch(batch: BaseBatch, state: State) -> None:
    PeriodicCallback(partial(end_lost_tasks, batch, state), _MILLISECONDS).start()


async def end_lost_tasks(batch: BaseBatch, state: State) -> None:
    """Should the worker turn out to be alive, its own event of success overrides this one."""
    started = {task.uuid: task for task in state.tasks.values() if task.state == states.STARTED}
    execution_ids = {int(found[1]) for task in started.values() if (found := _ARGUMENTS.match(str(task.args)))}
    if not execution_ids:
        return
    try:
        lost = await asyncio.wrap_future(_thread.submit(lost_units.task_ids, batch.repository, execution_ids))
    except BatchError as error:  # The pages and the metrics report an outage.
        log.debug("Lost tasks could not be looked for. %s", error)
        return
    for task in (started[each] for each in lost & started.keys()):
        if task.state == states.STARTED:
            # With a time of receipt, the event would count as a heartbeat of that worker.
            times = {"timestamp": time.time(), "local_received": None, "clock": task.clock}
            about = {"uuid": task.uuid, "hostname": task.worker.hostname, "exception": _EXCEPTION}
            state.event({"type": "task-failed", **about, **times})
