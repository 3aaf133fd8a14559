"""The jobs that are kept running, and what must be true of them in the end."""

import contextlib
import time
import traceback
from collections import Counter

from batch_celery import AlreadyComplete, AlreadyRunning, InvalidAction, RepositoryUnavailable, Status
from tests.soak import promises

LOADS = ["near-movable", "near-fixed", "far-movable", "far-fixed"]
CHARGES = ["near-charges", "far-charges"]
JOBS = Counter([*LOADS, *CHARGES], limited=4)
"""How many instances of each job are kept going."""
CUSTOMERS = 3
SMALL_ROWS = 90
NOTES = ["a", "child", "left", "z"]
ROWS = 300
PARAMS = {"partitions": 3, "pause": 0.01}


def _rows_of(job):
    return ROWS if job in LOADS else SMALL_ROWS


class Workload:
    """Keeps instances of each job running. It restarts what fails or stops, and has no other way to repair."""

    def __init__(self, cluster, far_db, service):
        self.cluster, self.far_db, self.service = cluster, far_db, service
        self.runs = {}
        """The job of every instance, by its `run` parameter."""
        self.live = {}
        """The latest execution of those that have yet to complete."""
        self.stopped = set()
        """The runs that a fault has stopped."""
        self.restarts = 0
        self.problems = []
        self.launching, self.given_up = True, False

    def keep_running(self):
        while (self.launching or self.live) and not self.given_up:
            for job in (JOBS - Counter(self.runs[run] for run in self.live)).elements():
                if self.launching:
                    run = str(len(self.runs) + 1)
                    self.runs[run], self.live[run] = job, None
            try:
                for run in list(self.live):
                    self._tend(run)
            except RepositoryUnavailable:
                pass
            except Exception:
                self.problems.append(f"The client met an error: {traceback.format_exc()}")
            time.sleep(0.2)

    def stop(self, run, execution):
        self.stopped.add(run)
        with contextlib.suppress(InvalidAction):
            execution.stop()

    def check(self):
        for run, execution in list(self.live.items()):
            steps = execution and [(step.name, step.status, step.partition_statuses) for step in execution.steps]
            self.problems.append(f"Run {run} is stuck: {execution!r}, {steps}, {execution and execution.waiting_for}")
        for run, job in self.runs.items():
            db = self.far_db if job.startswith("far") else self.cluster.db
            numbers, notes = self.cluster.numbers(run, db), self.cluster.notes(run, db)
            if repeated := len(numbers) - len(set(numbers)):
                self.problems.append(f"Run {run} of {job} has {repeated} duplicate rows.")
            if job in CHARGES:
                is_complete = run not in self.live
                self.problems += promises.check_charges(self.service, run, SMALL_ROWS, numbers, is_complete=is_complete)
            elif run not in self.live and (lost := _rows_of(job) - len(set(numbers))):
                self.problems.append(f"Run {run} of {job} has lost {lost} rows.")
            if run not in self.live and job in LOADS and notes != NOTES:
                self.problems.append(f"The tasklets of run {run} of {job} wrote {notes}.")
        self.problems += promises.check_service(self.service)
        self.problems += promises.check_limits(self.cluster.batch.executions("limited"))

    def _tend(self, run):
        execution, job = self.live[run], self.runs[run]
        status = execution and execution.status
        if status is Status.COMPLETED:
            totals = execution.instance_steps["charge" if job in CHARGES else "load"].totals
            counted = {totals.read, totals.written + totals.skipped}
            counted |= {execution.job_state["written"]} if job in LOADS else set()
            if counted != {_rows_of(job)}:
                self.problems.append(f"Run {run} of {job} counts {counted} rows, not {_rows_of(job)}.")
            del self.live[run]
        elif execution is None or not status.is_running:
            if execution is not None and not self._may_end(run, execution):
                self.problems.append(f"Run {run} of {job} ended {status}: {execution.error!r}")
            self.restarts += execution is not None
            try:
                own = {"rows": _rows_of(job), "service": self.service.url, "customer": int(run) // 2 % CUSTOMERS}
                self.live[run] = self.cluster.launch(job, run=run, **PARAMS | own)
            except (AlreadyRunning, AlreadyComplete) as refusal:  # the answer to an earlier try was lost
                self.live[run] = self.cluster.batch.execution(refusal.execution_id)

    def _may_end(self, run, execution):
        if execution.status is Status.STOPPED:
            return run in self.stopped
        return self.runs[run].endswith("fixed") and execution.error.type == "OwnerLost"
