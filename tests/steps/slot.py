"""A worker's slot, turned by hand."""

from batch_celery.engine import offers
from batch_celery.engine.claims import Owner
from batch_celery.runtime.execute import run_claimed, run_unit
from batch_celery.runtime.worker_context import WorkerContext

OWNER = Owner("node", "node", "task")


class Slot:
    """Runs units as a pool process does, but with no time limit on a continuation and no heartbeats to count."""

    def __init__(self, batch):
        self.batch, self.next = batch, None

    def may_go_on(self):
        return True

    def wants(self, offer):
        return True

    def next_owner(self):
        return OWNER

    def reserve(self, claimed):
        self.next = claimed

    def run_all(self):
        repository, jobs = self.batch.repository, self.batch.jobs
        steps = offers.list_steps({name: job.unit_keys() for name, job in jobs.items()})
        anything = offers.ClaimFilter(OWNER.node_id, tuple(jobs), steps, (), True)
        worker = WorkerContext(repository, jobs, OWNER, reserver=self)
        reports = []
        while found := offers.take(repository, anything, "database", 1).offers:
            reports.append(run_unit(worker, found[0].id, found[0].attempt))
            while claimed := self.next:
                self.next = None
                reports.append(run_claimed(worker, *claimed))
        return reports
