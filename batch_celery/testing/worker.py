"""Starts a test's worker. The test's own process loads and isolates the app with the same functions."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from celery import signals

from batch_celery.batch import Batch
from batch_celery.dispatch import messages, routing
from batch_celery.dispatch.internals import celery_app
from batch_celery.model.raising import contextmanager
from batch_celery.testing import isolation
from batch_celery.testing.clock import SetClock
from batch_celery.testing.failures import Failures
from batch_celery.testing.waits import SkippedWaits

READY = "The test worker is ready."
VARIABLES = "variables.json"
DJANGO_DATABASES = "django-databases.json"


def load(app_name: str) -> Batch:
    """Import the app and its modules, as a worker does."""
    return Batch.of(celery_app.load(app_name))


@contextmanager
def sandboxed(batch: Batch, folder: Path) -> Iterator[None]:
    variables = json.loads((folder / VARIABLES).read_text())
    with (
        isolation.redirected(batch, variables),
        isolation.StandIns(folder).enforced(),
        Failures(folder).enforced(),
        SetClock(batch, folder).enforced(),
        SkippedWaits(folder).enforced(),
    ):
        yield


def _load_on_djangos_databases(app_name: str, databases: str) -> Batch:
    from batch_celery.testing import django_databases

    # If the settings are known already, even what the app does while it is imported is kept from the real databases.
    knows_settings = "DJANGO_SETTINGS_MODULE" in os.environ
    if knows_settings:
        django_databases.use_in_worker(databases)
    batch = load(app_name)
    if not knows_settings:
        django_databases.use_in_worker(databases)
    django_databases.set_up_environment()
    return batch


def main(text: str) -> None:
    plan = json.loads(text)
    djangos = Path(plan["folder"], DJANGO_DATABASES)
    batch = _load_on_djangos_databases(plan["app"], djangos.read_text()) if djangos.exists() else load(plan["app"])
    app = batch.app
    steps = [step for job in batch.dispatcher.jobs.values() for step in job.graph["steps"].values()]
    queues = {step["queue"] for step in steps if "queue" in step}
    queues |= {*app.amqp.queues, routing.default_queue(app, messages.BROKER_TASK)}
    celery_app.replace_dead_processes_every(0.5)  # A test that kills one should not have to wait for Celery.
    # Write READY straight to standard output, since the app may redirect logging and sys.stdout.
    with open(1, "w", closefd=False) as output, sandboxed(batch, Path(plan["folder"])):
        signals.worker_ready.connect(lambda **_: print(READY, file=output, flush=True), weak=False)
        options = [f"--hostname={plan['name']}", f"--concurrency={plan['slots']}", f"--queues={','.join(queues)}"]
        app.worker_main(["worker", *options, "--pool=prefork", "--loglevel=INFO", "--without-mingle"])
