"""Workers whose connections go silent, while new ones work."""

import os
import signal

import pytest
import sqlalchemy as sa

from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


def is_listening(link):
    return b"LISTEN batch_units" in link.sent


@pytest.mark.parametrize(("database", "fault"), [("postgresql", "stall"), ("mysql", "drop")])
def test_a_worker_recovers_when_all_of_its_connections_go_silent(make_cluster, database, fault):
    cluster = make_cluster(database, transferable=True)
    with Proxy(cluster.url) as proxy:
        cluster.start(conf={"batch_database_url": proxy.url}, concurrency=1)
        cluster.completes(cluster.launch("load"))

        proxy.strike(fault)

        cluster.completes(cluster.launch("load", run="2"))
        if database == "postgresql":
            wait_until(lambda: proxy.links(is_listening), what="the worker to listen again")


@pytest.mark.parametrize(("database", "data"), [("pgbouncer", None), ("mysql", None), ("sqlite", "postgresql")])
def test_the_transaction_of_a_dead_pool_process_is_ended_though_the_server_never_hears_of_it(
    make_cluster, database, data
):
    cluster = make_cluster(database, data=data, transferable=True)
    with Proxy(cluster.config["options"].get("database") or cluster.url) as proxy:
        if data:
            cluster.config["options"]["database"] = proxy.url
        cluster.start(conf={} if data else {"batch_database_url": proxy.url})
        trap = cluster.trap("first commit of 30")
        execution = cluster.launch("load", tally=True)
        pid = trap.wait()

        assert proxy.strike("stall", lambda link: b"INSERT INTO numbers" in link.sent)
        os.kill(pid, signal.SIGKILL)

        cluster.completes(execution)


def test_a_recovery_that_meets_a_lock_holds_up_no_other(make_cluster):
    cluster = make_cluster(transferable=True)
    cluster.start(concurrency=2)
    traps = [cluster.trap("process 30"), cluster.trap("a")]
    locked, other = cluster.launch("load"), cluster.launch("note", run="2")
    pids = [trap.wait() for trap in traps]

    with cluster.db.begin() as connection:
        connection.execute(sa.text("SELECT 1 FROM batch_execution WHERE id = :id FOR UPDATE"), {"id": locked.id})
        os.kill(pids[0], signal.SIGKILL)
        waiting = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted")
        wait_until(lambda: connection.scalar(waiting), what="the first recovery to meet the lock")
        os.kill(pids[1], signal.SIGKILL)

        cluster.ends(other)
    cluster.completes(locked)
