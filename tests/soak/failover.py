"""Measures, on default settings, the seconds from a fault until another process has claimed the step."""

import argparse
import contextlib
import os
import random
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batch_celery.model.settings import Settings
from tests.support.cluster import Cluster
from tests.support.servers import MariaDB, PgBouncer, Postgres
from tests.support.waiting import wait_until
from tests.support.workers import Workers

FAULTS = {
    "Warm shutdown": lambda worker, pid: worker.terminate(),
    "Pool process killed": lambda worker, pid: os.kill(pid, signal.SIGKILL),
    "Worker killed": lambda worker, pid: worker.signal_group(signal.SIGKILL),
    "Worker frozen": lambda worker, pid: worker.signal_group(signal.SIGSTOP),
}


def measure(server, fault):
    """Two workers of one slot each on `batch://`, and a transferable chunk step that commits every 0.1 s."""
    with tempfile.TemporaryDirectory() as folder:
        url = server.create_database() if server else f"sqlite:///{folder}/repository.sqlite3"
        with contextlib.closing(Cluster(Workers(Path(folder)), url, conf={}, transferable=True)) as cluster:
            for _ in range(2):  # out of step with one another, as real workers are
                time.sleep(random.uniform(0, Settings.heartbeat_interval))
                cluster.start()
            time.sleep(random.uniform(2, 3) * Settings.heartbeat_interval)
            trap = cluster.trap("process 10")
            execution = cluster.launch("load", rows=10_000, pause=0.01)
            worker, pid = cluster.worker_at(trap), trap.wait()

            began = time.time()
            fault(worker, pid)
            trap.release()
            wait_until(lambda: execution.steps["load"].attempt > 1, 120, "the takeover")
            return execution.steps["load"].claimed_at.timestamp() - began


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.failover", description=__doc__)
    parser.add_argument("--samples", type=int, default=5)
    samples = parser.parse_args().samples
    with Postgres() as postgres, PgBouncer(postgres) as pgbouncer, MariaDB() as mariadb, ThreadPoolExecutor(8) as pool:
        servers = {"PostgreSQL": postgres, "PgBouncer": pgbouncer, "MariaDB": mariadb, "SQLite": None}
        print("| Fault |", " | ".join(servers), "|\n|" + " --- |" * (len(servers) + 1))
        for name, fault in FAULTS.items():
            pending = [[pool.submit(measure, server, fault) for _ in range(samples)] for server in servers.values()]
            times = [[future.result() for future in futures] for futures in pending]
            cells = [f"{statistics.median(each):.1f} ({max(each):.1f})" for each in times]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)
    print(f"\nSeconds: the median of {samples}, and the longest in brackets.")


if __name__ == "__main__":
    main()
