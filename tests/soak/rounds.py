"""One round of the soak: one set of servers, and a number of faults."""

import contextlib
import threading
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

import sqlalchemy as sa

from batch_celery import RepositoryUnavailable
from tests.soak.faults import Faults
from tests.soak.network import Network
from tests.soak.standstills import Standstills
from tests.soak.workload import Workload
from tests.support.cluster import QUICK, Cluster
from tests.support.payments import Payments
from tests.support.servers import PgBouncer, Redis
from tests.support.workers import Workers

SECONDS_BETWEEN_FAULTS = (0.2, 1.5)
SECONDS_TO_FINISH = 90


@dataclass
class Result:
    faults: Counter
    instances: int
    restarts: int
    takeovers: int
    fenced: int
    """How often a superseded owner was turned away."""
    explained: int
    """How often a job stood still and said why."""
    problems: list

    def __str__(self):
        return (
            f"{self.faults.total()} faults, {self.instances} instances, {self.takeovers} takeovers, "
            f"{self.restarts} restarts, {self.fenced} late commits refused, {self.explained} standstills explained, "
            f"{len(self.problems)} problems"
        )


def run_round(folder, seed, count, repository, data, broker):
    """`repository`, `data` and `broker` are running servers. None means SQLite, or `batch://`.

    The seed fixes the kinds of fault and their order. Where they land depends on the scheduler.
    """
    random = Random(seed)
    url, far_url = (
        server.create_database() if server else f"sqlite:///{folder / name}.sqlite3"
        for server, name in [(repository, "repository"), (data, "data")]
    )
    broker_url = "batch://"
    if broker is not None:
        broker_url = broker.create_database() if isinstance(broker, Redis) else broker.create_vhost()
    network = Network()
    conf = QUICK | {
        "batch_database_url": network.to_database(repository, url),
        "far_database": network.to_database(data, far_url),
        "broker_url": network.to_server(broker_url) if broker else broker_url,
        # Faults come faster than some steps commit, and that is not the steps' doing.
        "batch_max_takeovers": 1000,
    }
    service = Payments(latency=0.1)
    with network, service, contextlib.closing(Cluster(Workers(folder), url, conf=conf)) as cluster:
        cluster.batch.migrate()
        workload = Workload(cluster, cluster.tables_in(far_url), service)
        servers = [repository, data, *([repository.postgres] if isinstance(repository, PgBouncer) else [])]
        faults = Faults(cluster, workload, random, [server for server in servers if server], broker, network)
        plan = faults.plan(count)
        # In a thread, since a launch may have to wait until a frozen worker is thawed or evicted.
        operator = threading.Thread(target=workload.keep_running, daemon=True)
        operator.start()
        standstills = Standstills(cluster, workload.problems)
        threading.Thread(target=standstills.watch, daemon=True).start()
        for fault in plan:
            _mend_for(faults, random.uniform(*SECONDS_BETWEEN_FAULTS))
            with (folder / "faults.log").open("a") as log, contextlib.suppress(RepositoryUnavailable):
                print(time.strftime("%T"), fault.__name__, file=log)
                fault()
        workload.launching = False
        _mend_for(faults, SECONDS_TO_FINISH, lambda: operator.is_alive() or faults.frozen or faults.read_only)
        workload.given_up, standstills.watching = True, False
        workload.check()
        with cluster.db.connect() as connection:
            takeovers = connection.scalar(sa.text("SELECT count(*) FROM batch_attempt WHERE outcome = 'lost'"))
        logs = [worker.log() for worker in cluster.workers.started]
    fenced = sum(log.count("commits nothing more") + log.count("A later owner") for log in logs)
    names = Counter(fault.__name__ for fault in plan)
    explained = len(standstills.explained)
    return Result(names, len(workload.runs), workload.restarts, takeovers, fenced, explained, workload.problems)


def _mend_for(faults, seconds, needed=lambda: True):
    until = time.monotonic() + seconds
    faults.mend()
    while needed() and time.monotonic() < until:
        time.sleep(0.1)
        faults.mend()
