"""Workers, a client and the tables of `cluster_jobs`, on given servers. None of this needs pytest."""

import json
import os
import signal
import sys
import uuid

import sqlalchemy as sa

from batch_celery import NodeStatus
from tests.support import cluster_jobs
from tests.support.cluster_jobs import notes, numbers, tally
from tests.support.processes import ROOT, Process
from tests.support.traps import Trap
from tests.support.waiting import wait_until

APP = "tests.support.cluster_app"
# Short, but a worker must still go without a processor for four seconds before it is taken for dead.
QUICK = {
    "batch_heartbeat_interval": 0.5,
    "batch_unreachable_after": 3,
    "batch_remove_after": 4,
    "batch_rescue_after": 1,
    "batch_poll_interval": 0.1,
}


class Cluster:
    """`options` are the steps' and `conf` is Celery's. A `database` among the options is where the rows go."""

    def __init__(self, workers, url, broker_url="batch://", *, conf=QUICK, **options):
        self.workers, self.folder, self.url = workers, workers.folder, url
        conf = {"batch_database_url": url, "broker_url": broker_url, **conf}
        self.config = {"conf": conf, "options": options}
        self.batch = cluster_jobs.build(**self.config)
        self._engines, self._clients = {}, []
        self.db = self.tables_in(options.get("database") or url)

    def tables_in(self, url):
        if url not in self._engines:
            self._engines[url] = engine = sa.create_engine(url, poolclass=sa.NullPool)
            with engine.begin() as connection:
                if not sa.inspect(connection).has_table(tally.name):
                    cluster_jobs.metadata.create_all(connection)
                    connection.execute(tally.insert().values(id=1, total=0))
        return self._engines[url]

    def start(self, *, conf=None, without=(), wait=True, forked=True, **options):
        """Start a worker, and wait until it has joined. `without` names jobs, or steps of "abc", that it lacks."""
        config = self.config | {"conf": self.config["conf"] | (conf or {}), "without": without}
        worker = self.workers.start(APP, env={"CLUSTER": json.dumps(config)}, wait=False, forked=forked, **options)
        return self.joined(worker) if wait else worker

    def start_many(self, count, **options):
        return [self.joined(worker) for worker in [self.start(wait=False, **options) for _ in range(count)]]

    def joined(self, worker):
        worker.wait_until_ready()
        wait_until(lambda: self.status_of(worker) is NodeStatus.ACTIVE, what=f"{worker.name} to join")
        return worker

    def node_of(self, worker):
        return next((node for node in self.batch.nodes() if node.name == worker.name), None)

    def status_of(self, worker):
        node = self.node_of(worker)
        return node and node.status

    def params(self, run="1", **params):
        return {"run": run, "folder": str(self.folder), **params}

    def launch(self, job, **params):
        return self.batch.jobs[job].launch(self.params(**params))

    def client(self, method, job, *, name="client", **params):
        """Call `launch` or `run` in a process of its own."""
        command = [sys.executable, "-m", APP, method, job, json.dumps(self.params(**params)), name]
        env = os.environ | {"CLUSTER": json.dumps(self.config), "PYTHONPATH": str(ROOT)}
        log_path = self.folder / f"client-{uuid.uuid4().hex[:8]}.log"
        self._clients.append(Process(command, log_path, forked=True, env=env, cwd=self.folder))
        return self._clients[-1]

    def trap(self, place, error=None):
        return Trap(self.folder, place, error)

    def worker_at(self, trap):
        """Wait for the trap to catch a process, and return the worker that it belongs to."""
        group = os.getpgid(trap.wait())
        return next(worker for worker in self.workers.started if worker.pid == group)

    def kill_at(self, *places):
        """Set traps now. The function that is returned kills each process that they catch, in whatever order."""
        traps = [self.trap(place) for place in places]

        def kill_them():
            while traps:
                trap = wait_until(lambda: next((each for each in traps if each.sprung), None), what=f"one of {places}")
                os.kill(trap.wait(), signal.SIGKILL)
                traps.remove(trap)

        return kill_them

    def numbers(self, run="1", db=None):
        with (db or self.db).connect() as connection:
            return sorted(connection.scalars(sa.select(numbers.c.n).where(numbers.c.run == run)))

    def notes(self, run="1", db=None):
        with (db or self.db).connect() as connection:
            return sorted(connection.scalars(sa.select(notes.c.note).where(notes.c.run == run)))

    def ends(self, execution, status="COMPLETED", timeout=60):
        """Wait for an execution, and check how it ended."""
        __tracebackhide__ = True
        error = execution.wait(timeout).error
        assert execution.status == status, f"{execution!r}\n{error}\n{error and error.traceback}"
        return execution

    def completes(self, execution, rows=100, timeout=60):
        """Wait for an execution to complete, with every row written and counted exactly once."""
        __tracebackhide__ = True
        self.ends(execution, timeout=timeout)
        found = self.numbers(execution.params["run"])
        assert found == list(range(rows)), f"Expected each of {rows} rows once, but found {found}."
        if load := execution.instance_steps.get("load"):
            assert (load.totals.read, load.totals.written) == (rows, rows), load.totals
        return execution

    def is_lost(self, execution):
        """Wait for an execution to fail because work that may not move lost its owner."""
        __tracebackhide__ = True
        error = self.ends(execution, "FAILED").error
        assert error.type == "OwnerLost" and "not transferable" in error.message, error
        return execution

    def close(self):
        for client in self._clients:
            client.kill()
        self.workers.close()
        self.batch.close()
        self.batch.app.close()
