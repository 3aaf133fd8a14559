"""What a test's process and its workers both do to the app, and the worker's own start."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from celery import signals
from celery.app.utils import find_app
from celery.concurrency.asynpool import AsynPool

from batch_celery.batch import Batch
from batch_celery.dispatch import messages, routing
from batch_celery.testing import isolation
from batch_celery.testing.failures import Failures

READY = "The test worker is ready."
VARIABLES = "variables.json"


def load(app_name: str) -> Batch:
    """Import the app and its modules, as a worker does."""
    app = find_app(app_name)
    app.loader.init_worker()
    app.finalize()
    return Batch.of(app)


@contextmanager
def sandboxed(batch: Batch, folder: Path) -> Iterator[None]:
    variables = json.loads((folder / VARIABLES).read_text())
    with isolation.disconnected(batch, variables), isolation.StandIns(folder).enforced(), Failures(folder).enforced():
        yield


def main(text: str) -> None:
    plan = json.loads(text)
    batch = load(plan["app"])
    app = batch.app
    steps = [step for job in batch.dispatcher.jobs.values() for step in job.graph["steps"].values()]
    queues = {step["queue"] for step in steps if "queue" in step}
    queues |= {*app.amqp.queues, routing.default_queue(app, messages.SENT_TASK)}
    # Celery replaces a killed pool process only every five seconds, which a test would sit out.
    mock.patch.object(AsynPool, "timers", property(lambda pool: {pool.maintain_pool: 0.5})).start()
    # Straight to the file, whatever the app makes of logging and of sys.stdout.
    with open(1, "w", closefd=False) as output, sandboxed(batch, Path(plan["folder"])):
        signals.worker_ready.connect(lambda **_: print(READY, file=output, flush=True), weak=False)
        options = [f"--hostname={plan['name']}", f"--concurrency={plan['slots']}", f"--queues={','.join(queues)}"]
        app.worker_main(["worker", *options, "--pool=prefork", "--loglevel=INFO", "--without-mingle"])
