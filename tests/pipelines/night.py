"""A worker that is cranked by hand, so that a test decides which job ends when. The rest is the public API."""

import sqlalchemy as sa

from batch_celery import Flow, Tasklet, end, fail
from batch_celery.engine import sleeping
from batch_celery.engine.claims import Owner
from batch_celery.pipelines import Pipeline, Profile, State
from batch_celery.repository.columns import now
from batch_celery.repository.schema import executions, units
from batch_celery.runtime.execute import run_unit
from batch_celery.runtime.worker_context import WorkerContext

CODES = ("SUCCESS", "WARNING", "PENDING", "SPECIAL")
UNFINISHED = (State("FAILURE", "restartable"), State("PENDING", "pending"))
PLAIN = Profile(*UNFINISHED, "WARNING", "SUCCESS")
USUAL = Profile(*UNFINISHED, "WARNING", "SUCCESS", State("SKIPPED", unreachable=True))


class Night:
    def __init__(self, batch):
        self.batch = batch
        self.worker = WorkerContext(batch.repository, batch.jobs, Owner("by-hand", "by-hand", None))
        self.ran = []
        self._script = (None, None)

    def job(self, name, **options):
        def work(ctx):
            code, action = self._script
            self.ran.append(name)
            if action is not None:
                action(ctx)
            if code == "FAILURE":
                raise RuntimeError(f"{name} broke")
            return code

        step = Tasklet("work", work)
        endings = {code: end(exit_code=code) for code in CODES} | {"COMPLETED": end(), "FAILED": fail()}
        return self.batch.job(name, Flow(step).on(step, endings), **options)

    def jobs(self, names):
        return [self.job(name) for name in names]

    def pipeline(self, name, *members, profile=USUAL, **options):
        return Pipeline(self.batch, name, members, profile=profile, **options)

    def start(self, *members, params=None, name="P", **options):
        return self.launch(self.pipeline(name, *members, **options), params)

    def launch(self, pipeline, params=None, **options):
        run = pipeline.launch(params, **options)
        self.settle()
        return run

    def settle(self):
        """Run the pipelines' own units until none is due."""
        while due := self.ready(units.c.step_name == "pipeline"):
            run_unit(self.worker, *due[0])

    def ready(self, *conditions):
        if (due_in := sleeping.wake_in(self.batch.repository)) is not None and due_in <= 0:
            sleeping.wake_due(self.batch.repository)
        query = sa.select(units.c.id, units.c.attempt).where(units.c.phase == "ready", units.c.offer_at <= now())
        with self.batch.repository.read() as connection:
            return connection.execute(query.where(*conditions).order_by(units.c.id)).all()

    def end(self, run, member, code="SUCCESS", action=None):
        """Let a member's job run to its end."""
        self.settle()
        found = run.member(member)
        assert found.state == "RUNNING", found
        self.work(found.execution_id, code, action)
        self.settle()

    def work(self, execution_id, code="SUCCESS", action=None):
        [unit] = self.ready(units.c.execution_id == execution_id)
        self.perform(unit, code, action)

    def perform(self, unit, code, action):
        self._script = (code, action)
        run_unit(self.worker, *unit)

    def alone(self, job, params=None, code="COMPLETED"):
        """Launch a job on its own, and let it end unless `code` is None."""
        execution = job.launch(params)
        if code is not None:
            self.work(execution.id, code)
            self.settle()
        return execution

    def states(self, run):
        """Each member's exit state if it is final, and otherwise where it stands."""
        self.settle()
        return {each.path: each.exit_state if each.state == "FINAL" else each.state for each in run.members[1:]}

    def running(self, run):
        return {path for path, state in self.states(run).items() if state == "RUNNING"}

    def latest(self, run):
        self.settle()
        return next(e for e in self.batch.executions(run.job_name) if e.record.instance_id == run.record.instance_id)

    def backdate(self, execution, **times):
        with self.batch.repository.main.transaction() as connection:
            connection.execute(executions.update().filter_by(id=execution.id).values(times))
