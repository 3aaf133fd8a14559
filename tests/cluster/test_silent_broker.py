"""Connections that go quiet without being closed."""

import pytest

from batch_celery import NodeStatus
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

BROKERS = ["redis", "rabbitmq"]


def broker_proxy(cluster):
    return Proxy(cluster.config["conf"]["broker_url"])


@pytest.mark.parametrize("broker", BROKERS)
def test_a_worker_says_that_its_broker_is_silent_loses_its_placements_and_recovers(make_cluster, broker):
    cluster = make_cluster("postgresql", broker, placement=["round_robin"])
    with broker_proxy(cluster) as proxy:
        cluster.start(args=["--queues=celery"])
        cut_off = cluster.start(conf={"broker_url": proxy.url}, args=["--queues=celery,own", "--task-events"])

        proxy.new_links = "stall"
        silent = proxy.strike("stall")

        cluster.completes(cluster.launch("spread", partitions=4))
        wait_until(lambda: cluster.status_of(cut_off) is NodeStatus.DISCONNECTED, what="the worker to say so")
        later = cluster.completes(cluster.launch("spread", run="2"))
        assert cut_off.name not in later.steps["load"].state["nodes"]

        proxy.new_links = None
        trap = cluster.trap("own")
        # The broker still believes in the silent connection, and gives that its share.
        for _ in range(10):
            cluster.batch.app.send_task("own", [str(cluster.folder), "own"], queue="own")
        assert cluster.worker_at(trap) is cut_off
        cluster.joined(cut_off)
        for link in silent:
            link.cut()
        wait_until(lambda: cluster.batch.app.control.ping([cut_off.name]), what="remote control")


@pytest.mark.parametrize("broker", BROKERS)
def test_a_launch_replaces_a_silent_connection(make_cluster, broker):
    cluster = make_cluster("postgresql", broker, conf={"batch_rescue_after": 600})
    cluster.start()
    with broker_proxy(cluster) as proxy:
        cluster.batch.app.conf.broker_url = proxy.url
        cluster.ends(cluster.launch("note"))
        (node,) = cluster.batch.nodes()

        assert proxy.strike("stall")
        wait_until(lambda: (cluster.batch.nodes()[0].heartbeat_at - node.heartbeat_at).seconds > 1, what="a pause")

        cluster.ends(cluster.launch("note", run="2"))


def test_a_gevent_worker_replaces_its_silent_connections_to_rabbitmq(make_cluster):
    pytest.importorskip("gevent")
    cluster = make_cluster("postgresql", "rabbitmq")
    with broker_proxy(cluster) as proxy:
        worker = cluster.start(conf={"broker_url": proxy.url}, pool="gevent", forked=False)
        worker.wait_for_log("pidbox: Connected")

        proxy.strike("stall")

        worker.wait_for_log("The broker did not answer")
        cluster.ends(cluster.launch("abc"))


def test_a_silent_database_keeps_no_worker_from_the_apps_own_tasks(make_cluster):
    cluster = make_cluster("mysql", "redis")
    with Proxy(cluster.url) as proxy:
        proxy.new_links = "stall"
        trap = cluster.trap("own")
        cluster.batch.app.send_task("own", [str(cluster.folder), "own"])

        worker = cluster.start(conf={"batch_database_url": proxy.url}, wait=False)

        assert cluster.worker_at(trap) is worker


def test_a_solo_worker_that_runs_a_long_step_is_not_taken_for_disconnected(make_cluster):
    cluster = make_cluster("sqlite", "redis", conf={"batch_unreachable_after": 2})
    worker, trap = cluster.start(pool="solo"), cluster.trap("before a")
    cluster.launch("note")
    trap.wait()
    since = cluster.node_of(worker).heartbeat_at

    wait_until(lambda: (cluster.node_of(worker).heartbeat_at - since).seconds > 2, what="some heartbeats")

    assert cluster.status_of(worker) is NodeStatus.ACTIVE
