"""Servers and warm workers."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from batch_celery import Status
from benchmarks import app
from benchmarks.data import STEPS, expect
from tests.support.processes import ROOT, Process
from tests.support.servers import Postgres, Redis
from tests.support.servers.base import Port
from tests.support.waiting import wait_until
from tests.support.workers import Workers

LATENCY = 0.001
QUIET = ["--loglevel=WARNING"]


class Rig(ExitStack):
    """A PostgreSQL with its stock durability, and a Redis."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self.postgres = self.enter_context(Postgres(fsync="on", full_page_writes="on")).start()
        self.redis = self.enter_context(Redis()).start()

    @contextmanager
    def ours(self, mode="database", nodes=2, is_remote=False):
        """One-slot workers on an empty database: on batch:// in database mode, and on Redis in broker mode."""
        direct = self.postgres.create_database()
        url = self.reach(direct, is_remote)
        broker = "batch://" if mode == "database" else self.reach(self.redis.create_database(), is_remote)
        environment = {"BENCH_BROKER": broker, "BENCH_DATABASE": url, "BENCH_MODE": mode}
        with ExitStack() as stack:
            stack.callback(self.postgres.drop_database, direct)
            batch = stack.enter_context(closing(app.make(broker, url, mode)))
            db = stack.enter_context(psycopg.connect(libpq_url(direct), autocommit=True))
            batch.migrate()
            workers = stack.enter_context(Workers(self.folder))
            for _ in range(nodes):
                workers.start("benchmarks.app", env=environment, args=QUIET, wait=False)
            cluster = Cluster(batch, db, workers.started, self.postgres.log)
            wait_until(lambda: cluster.nodes_used() == nodes, 300, "every worker to run a partition")
            yield cluster

    @contextmanager
    def database(self):
        """The URL of an empty database, as libpq takes it."""
        url = self.postgres.create_database()
        try:
            yield libpq_url(url)
        finally:
            self.postgres.drop_database(url)

    @contextmanager
    def two_processes(self, module, url):
        """A peer's workers. Each gets the URL and a name, and prints "ready"."""
        with ExitStack() as stack:
            for name in ("first", "second"):
                log = self.folder / f"{module}-{name}.log"
                worker = Process([sys.executable, "-m", module, url, name], log, cwd=ROOT)
                stack.callback(worker.kill)
                wait_until(lambda worker=worker: "ready" in worker.log(), what=f"the {name} worker of {module}")
            yield

    def reach(self, url, is_remote):
        """The URL of one of our servers. If it `is_remote`, each round trip takes `LATENCY` longer."""
        if not is_remote:
            return url
        url, port = make_url(url), self.enter_context(Port())
        command = [sys.executable, "-m", "benchmarks.delay", port, url.port, LATENCY]
        proxy = Process(command, self.folder / f"delay-{port}.log", cwd=ROOT)
        self.callback(proxy.kill)
        wait_until(proxy.log, what="the proxy")
        return url.set(port=port).render_as_string(hide_password=False)


class Cluster:
    def __init__(self, batch, db, workers, server_log):
        self.batch, self.db, self.workers, self.server_log = batch, db, workers, server_log

    def run(self, job, **params):
        """Launch a job and wait for it, as a user would. Returns the seconds that took, and the execution."""
        began = time.perf_counter()
        execution = self.batch.launch(job, params, new=True).wait(1800)
        seconds = time.perf_counter() - began
        expect((execution.status, execution.error), (Status.COMPLETED, None))
        return seconds, execution

    def fan(self, count):
        seconds, execution = self.run("fan", n=count)
        expect(execution.steps["part"].partition_statuses, {Status.COMPLETED: count})
        expect(execution.steps["join"].status, Status.COMPLETED)
        return seconds

    def sequence(self):
        seconds, execution = self.run("sequence")
        expect(len(execution.steps), STEPS)
        return seconds

    def largest_process(self):
        """The peak size of the workers' largest process, in MB."""
        pids = [pid for worker in self.workers for pid in (worker.pid, *(each.pid for each in worker.children()))]
        return max(map(peak_megabytes, pids))

    def nodes_used(self):
        _, execution = self.run("naps", n=2 * len(self.workers), seconds=0.3)
        return len({partition.node_name for partition in execution.steps["nap"].partitions})

    @contextmanager
    def traffic(self):
        """Count the statements in the server's own log, BEGIN and COMMIT included, and the transactions that wrote."""
        counts = {}
        self._set_logging("all")
        start, first = len(self.server_log()), self._next_transaction()
        yield counts
        counts["commits"] = self._next_transaction() - first
        counts["statements"] = len(re.findall(r"LOG:  (?:statement|execute [^:]*): ", self.server_log()[start:])) - 2
        self._set_logging("none")

    def _set_logging(self, level):
        self.db.execute(f"ALTER SYSTEM SET log_statement = '{level}'")
        self.db.execute("SELECT pg_reload_conf()")
        wait_until(lambda: self.db.execute("SHOW log_statement").fetchone() == (level,), what="the setting")

    def _next_transaction(self):
        return int(self.db.execute("SELECT pg_snapshot_xmax(pg_current_snapshot())::text").fetchone()[0])


def libpq_url(url):
    return url.replace("+psycopg", "")


def psql(url, *commands):
    """Run the commands in one transaction."""
    options = ["-Xq1", "-v", "ON_ERROR_STOP=1", *(f"--command={each}" for each in commands)]
    subprocess.run(["psql", *options, libpq_url(url)], check=True)


def peak_megabytes(pid):
    """Linux only."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def report(label, figure, target=""):
    print(f"{label:<62}{figure:>28}   {target}".rstrip(), flush=True)


def at_most(value, limit, unit=""):
    return f"{'met' if value <= limit else 'MISSED'}: at most {limit:g}{unit}"
