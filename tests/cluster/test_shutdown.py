"""Deploys, Celery's three kinds of shutdown, and its other pools."""

import signal

import pytest
from celery import version_info

from batch_celery import WaitTimeout
from tests.support.waiting import wait_until

SPAWN = {"conf": {"worker_pool_start_method": "spawn"}, "forked": False}
POOLS = {"prefork": {}, "threads": {"pool": "threads"}, "solo": {"pool": "solo"}, "spawn": SPAWN}


def outcomes(step):
    return [attempt.outcome for attempt in step.attempts]


@pytest.mark.parametrize(
    ("pool", "database", "broker"),
    [
        ("prefork", "postgresql", "redis"),
        ("threads", "sqlite", None),
        ("solo", "mysql", "redis"),
        ("spawn", "sqlite", None),
    ],
)
def test_a_rolling_deploy_fails_no_chunk_step(make_cluster, pool, database, broker):
    cluster = make_cluster(database, broker)
    old, trap = cluster.start(**POOLS[pool]), cluster.trap("process 30")
    execution = cluster.launch("load")
    trap.wait()
    new = cluster.start()

    old.terminate()
    wait_until(lambda: cluster.status_of(old) == "DRAINING", what="the worker to drain")
    trap.release()

    step = cluster.completes(execution).steps["load"]
    assert (outcomes(step), step.node_name) == (["yielded"], new.name)
    assert old.wait() == 0
    assert cluster.node_of(old) is None


def test_a_warm_shutdown_waits_for_a_tasklet_however_long_it_takes(make_cluster):
    cluster = make_cluster()
    cluster.start_many(2)
    trap, execution = cluster.trap("a"), cluster.launch("abc")
    old = cluster.worker_at(trap)
    since = cluster.node_of(old).heartbeat_at

    old.terminate()
    wait_until(lambda: (cluster.node_of(old).heartbeat_at - since).seconds > 4, what="the removal time to pass")
    trap.release()

    assert [(step.attempt, step.node_name == old.name) for step in cluster.ends(execution).steps] == [
        (1, True),
        (1, False),
        (1, False),
    ]
    assert old.wait() == 0


@pytest.mark.skipif(version_info < (5, 5), reason="Soft shutdown came with Celery 5.5.")
def test_a_soft_shutdown_hands_over_a_tasklet_that_watches_stopping(make_cluster):
    cluster = make_cluster("sqlite", conf={"worker_soft_shutdown_timeout": 60})
    cluster.start_many(2)
    trap, execution = cluster.trap("patient"), cluster.launch("patient")
    old = cluster.worker_at(trap)
    trap.release()

    old.send_signal(signal.SIGQUIT)

    assert outcomes(cluster.ends(execution).steps["patient"]) == ["yielded"]
    assert cluster.notes() == ["patient"]


@pytest.mark.parametrize(("broker", "how"), [(None, "cold"), ("redis", "group")])
def test_work_that_a_shutdown_cuts_off_is_lost_at_once_and_not_stopped(make_cluster, broker, how):
    cluster = make_cluster("mysql", broker, conf={"batch_remove_after": 300})
    old = cluster.start(concurrency=2)
    traps = [cluster.trap("write 10"), cluster.trap("write 60")]
    execution = cluster.launch("spread", partitions=2, movable={"p0": True})
    for trap in traps:
        trap.wait()

    if how == "cold":
        old.send_signal(signal.SIGQUIT)
    else:
        old.signal_group(signal.SIGTERM)
    old.wait()
    cluster.start()

    assert cluster.is_lost(execution).error.partition == "p1"
    assert cluster.numbers() == list(range(60))
    cluster.completes(execution.restart())


@pytest.mark.parametrize("pool", ["threads", "solo"])
def test_a_cold_shutdown_of_a_pool_that_cannot_kill_hands_over(make_cluster, pool):
    cluster = make_cluster(transferable=True, conf={"batch_remove_after": 300})
    old, trap = cluster.start(pool=pool), cluster.trap("process 30")
    execution = cluster.launch("load")
    trap.wait()
    cluster.start()

    old.send_signal(signal.SIGQUIT)
    wait_until(lambda: cluster.status_of(old) == "DRAINING", what="the worker to drain")
    trap.release()

    assert outcomes(cluster.completes(execution).steps["load"]) == ["yielded"]
    old.wait()


def test_threads_run_partitions_side_by_side_and_a_kill_moves_them_all(make_cluster):
    cluster = make_cluster(transferable=True)
    old = cluster.start(pool="threads", concurrency=3)
    traps = [cluster.trap(f"write {first}") for first in (10, 40, 70)]
    execution = cluster.launch("spread", rows=90)
    assert {trap.wait() for trap in traps} == {old.pid}

    old.kill()
    cluster.start(pool="solo")

    partitions = cluster.completes(execution, rows=90).steps["load"].partitions
    assert [outcomes(partition) for partition in partitions] == [["lost"]] * 3


@pytest.mark.parametrize("broker", [None, "redis"])
def test_a_job_that_no_worker_has_waits_and_says_so(make_cluster, broker):
    cluster = make_cluster("sqlite", broker)
    cluster.start(without=["load"])
    execution = cluster.launch("load")
    cluster.ends(cluster.launch("note"))

    with pytest.raises(WaitTimeout, match="no live worker has the job 'load'"):
        execution.wait(0.1)

    cluster.start()
    assert cluster.completes(execution).steps["load"].attempt == 1


def test_a_worker_on_another_repository_says_so_and_the_right_one_runs_the_step(make_cluster):
    cluster = make_cluster("sqlite", "redis")
    stray = cluster.start(conf={"batch_database_url": f"sqlite:///{cluster.folder}/other.sqlite3"}, wait=False)

    execution = cluster.launch("load")

    stray.wait_for_log("was sent from another repository")
    cluster.start()
    cluster.completes(execution)
