"""Launches that race, launchers that vanish, and what a launch puts on the broker."""

import base64
import json
from collections import Counter

import pytest
import redis

from tests.support.waiting import wait_until


def race(cluster, runs):
    """Launch from one process for each of `runs`, all at once, and count the answers."""
    traps = [cluster.trap(f"start of {number}") for number in range(len(runs))]
    clients = [cluster.client("launch", "note", name=str(number), run=run) for number, run in enumerate(runs)]
    for trap in traps:
        trap.wait()
    for trap in traps:
        trap.release()
    for client in clients:
        assert client.wait() == 0, client.log()
    return Counter(client.log().strip("0123456789 \n") for client in clients)


@pytest.mark.parametrize("database", ["postgresql", "mysql", "sqlite"])
@pytest.mark.usefixtures("first_use")
def test_of_twenty_racing_first_uses_one_launch_of_each_instance_wins(make_cluster, database):
    cluster = make_cluster(database, quick=False)

    assert race(cluster, ["same"] * 20) == {"accepted": 1, "refused AlreadyRunning": 19}
    cluster.batch.executions()[0].stop()
    # Ten restarts of that instance, among ten launches of others.
    assert race(cluster, ["same"] * 10 + [str(n) for n in range(10)]) == {"accepted": 11, "refused AlreadyRunning": 9}

    cluster.start(concurrency=2)
    for execution in cluster.batch.executions()[:-1]:
        assert cluster.notes(cluster.ends(execution).params["run"]) == ["a"]


@pytest.mark.parametrize("database", ["postgresql", "mysql"])
def test_a_launcher_that_freezes_in_its_transaction_blocks_no_later_launch(make_cluster, database):
    cluster = make_cluster(database, conf={"batch_unreachable_after": 2, "batch_remove_after": 2})
    trap = cluster.trap("adding an execution")
    frozen = cluster.client("launch", "note")
    trap.wait()
    frozen.freeze()

    second = cluster.client("launch", "note")

    assert second.wait(30) == 0 and "accepted" in second.log()
    trap.release()
    frozen.thaw()
    assert frozen.wait() == 1 and "RepositoryUnavailable" in frozen.log()
    assert len(cluster.batch.executions()) == 1


def test_a_launch_inside_a_transaction_runs_only_once_that_commits(make_cluster):
    cluster = make_cluster("postgresql", "redis")
    job = cluster.batch.jobs["note"]
    cluster.start()

    with cluster.db.connect() as late, cluster.db.connect() as undone:
        execution = job.launch(cluster.params("late"), connection=late)
        job.launch(cluster.params("undone"), connection=undone)
        cluster.ends(cluster.launch("note"))
        assert cluster.notes("late") == []
        late.commit()
        undone.rollback()

    cluster.ends(execution)
    assert (cluster.notes("late"), cluster.notes("undone")) == (["a"], [])


def test_a_dispatcher_that_dies_part_way_through_its_messages_loses_no_partition(make_cluster):
    cluster = make_cluster("postgresql", "redis")
    cluster.start(concurrency=2)
    kill_it = cluster.kill_at("message for partition 'p3'")
    execution = cluster.launch("fan", partitions=10)

    kill_it()

    cluster.ends(execution)
    assert cluster.notes() == ["after", *(f"p{index}" for index in range(10))]


def test_messages_stay_small_and_a_backlog_is_never_published_twice(make_cluster):
    cluster = make_cluster("postgresql", "redis", queue="work")
    worker = cluster.start(args=["-Q", "work", "--prefetch-multiplier=1"])
    cluster.trap("p0")
    cluster.launch("fan", partitions=300, padding="x" * 100_000)

    with redis.Redis.from_url(cluster.config["conf"]["broker_url"]) as client:
        wait_until(lambda: client.llen("work") >= 5, what="the window of 8, less what the worker holds")
        since = cluster.node_of(worker).heartbeat_at
        wait_until(lambda: (cluster.node_of(worker).heartbeat_at - since).seconds >= 2, what="them to be overdue")
        messages = client.lrange("work", 0, -1)

    assert len(messages) == len({json.loads(message)["body"] for message in messages}) < 8
    assert max(map(len, messages)) < 2000


def test_no_password_reaches_a_log_or_a_message(make_cluster, postgres, redis_server):
    cluster = make_cluster("postgresql", "redis")
    conf = cluster.config["conf"]
    secret = {"batch_database_url": conf["batch_database_url"].replace("postgres@", "postgres:hunter2@")}
    worker = cluster.start(conf=secret, args=["--loglevel=DEBUG", "-E"])
    cluster.trap("a", error=f"could not use {secret['batch_database_url']}")

    with redis.Redis.from_url(conf["broker_url"]) as client, client.pubsub() as events:
        events.psubscribe("*celeryev*")
        cluster.ends(cluster.launch("note"), "FAILED")
        bodies = []

        def heard_of_failure():
            message = events.get_message(ignore_subscribe_messages=True)
            bodies.extend([base64.b64decode(json.loads(message["data"])["body"]).decode()] if message else [])
            return any("task-failed" in body for body in bodies)

        wait_until(heard_of_failure, what="the event")
    postgres.stop()
    worker.wait_for_log("heartbeat failed")

    assert "postgres:***@" in worker.log()
    assert "hunter2" not in worker.log() + "".join(bodies)
