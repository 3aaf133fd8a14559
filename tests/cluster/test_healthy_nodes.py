"""A worker that is only busy, or is set up in an unusual way, stays ACTIVE."""

import pytest

from batch_celery import NodeStatus
from tests.support.waiting import wait_until

LIMIT = 2
QUIET = ["--without-heartbeat", "--without-gossip", "--without-mingle"]


def stays_active(cluster, worker):
    since = cluster.node_of(worker).heartbeat_at
    wait_until(lambda: (cluster.node_of(worker).heartbeat_at - since).seconds > LIMIT + 1, what="some heartbeats")
    assert cluster.status_of(worker) is NodeStatus.ACTIVE


def folder_broker(folder):
    names = ("data_folder_in", "data_folder_out", "control_folder")
    options = dict.fromkeys(names, str(folder / "messages")) | {"polling_interval": 0.1}
    (folder / "messages").mkdir()
    return {"broker_url": "filesystem://", "broker_transport_options": options, "worker_enable_remote_control": False}


@pytest.mark.parametrize("pool", ["gevent", "prefork"])
def test_a_consumer_that_waits_for_a_free_slot_has_not_lost_its_broker(make_cluster, workers, pool):
    """Without Celery's event loop, the consumer blocks when it hands a task to a full pool."""
    if pool == "gevent":
        pytest.importorskip("gevent")
    conf = {"batch_unreachable_after": LIMIT, "batch_rescue_after": 0.3}
    conf |= {} if pool == "gevent" else folder_broker(workers.folder)
    cluster = make_cluster("postgresql", "redis", conf=conf)
    worker, trap = cluster.start(pool=pool, forked=False, args=QUIET), cluster.trap("before a")
    first = cluster.launch("note")
    trap.wait()

    second = cluster.launch("load", run="2")

    stays_active(cluster, worker)
    assert second.waiting_for == [f"Step 'load' is waiting for a free slot on {worker.name}."]
    trap.release()
    cluster.ends(first)
    cluster.completes(second)


def test_an_idle_worker_without_remote_control_or_events(make_cluster):
    conf = {"batch_unreachable_after": LIMIT, "worker_enable_remote_control": False, "broker_heartbeat": 0}
    cluster = make_cluster("postgresql", "rabbitmq", conf=conf)
    worker = cluster.start(pool="threads", args=QUIET)

    stays_active(cluster, worker)

    cluster.ends(cluster.launch("abc"))
    assert "did not answer" not in worker.log()
