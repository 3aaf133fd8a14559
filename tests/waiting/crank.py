"""A worker that is cranked by hand, so that a test decides when a wait is over."""

import sqlalchemy as sa

from batch_celery.engine import sleeping
from batch_celery.engine.claims import Owner
from batch_celery.repository.schema import units
from batch_celery.runtime.execute import run_unit
from batch_celery.runtime.worker_context import WorkerContext


class Crank:
    def __init__(self, batch):
        self.repository = batch.repository
        self.worker = WorkerContext(batch.repository, batch.jobs, Owner("by-hand", "by-hand", None))

    def run(self):
        """Run units until none is ready."""
        query = sa.select(units.c.id, units.c.attempt).where(units.c.phase == "ready").order_by(units.c.id)
        while True:
            with self.repository.read() as connection:
                if (unit := connection.execute(query).first()) is None:
                    return
            run_unit(self.worker, *unit)

    def wake(self):
        """End every wait, and run on."""
        self.repository.transact(sleeping.wake_now)
        self.run()
