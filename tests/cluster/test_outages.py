"""The database or the broker goes away, loses its data, or repeats itself."""

import itertools
import os
import signal
import time

import pytest
import redis
import sqlalchemy as sa

from batch_celery import WaitTimeout
from tests.support.cluster import QUICK
from tests.support.waiting import wait_until


def server_of(request, database):
    return request.getfixturevalue("mariadb" if database == "mysql" else "postgres")


@pytest.mark.parametrize(
    ("database", "broker", "end"),
    [("postgresql", "redis", "kill"), ("pgbouncer", None, "stop"), ("mysql", None, "kill")],
)
def test_a_database_restart_in_mid_chunk_costs_only_that_chunk(request, make_cluster, database, broker, end):
    cluster = make_cluster(database, broker, transferable=False)
    cluster.start(concurrency=3)
    traps = [cluster.trap(place) for place in ("write 10", "write 60", "process 110")]
    execution = cluster.launch("spread", rows=150, partitions=3, movable={"p0": True})
    for trap in traps:
        trap.wait()

    getattr(server_of(request, database), end)()
    server_of(request, database).start()
    for trap in traps:
        trap.release()

    # p1 may not move, and lost an open transaction. p2 was between two, and did not notice.
    assert cluster.is_lost(execution).error.partition == "p1"
    assert cluster.numbers() == [*range(60), *range(100, 150)]
    cluster.completes(execution.restart(), rows=150)


def test_a_database_restart_in_mid_takeover_is_made_up_by_a_later_sweep(make_cluster, postgres):
    cluster = make_cluster(transferable=True)
    cluster.start_many(2)
    trap, takeover = cluster.trap("write 30"), cluster.trap("recording a loss")
    execution = cluster.launch("load")
    cluster.worker_at(trap).kill()
    takeover.wait()

    postgres.restart()
    takeover.release()

    assert len(cluster.completes(execution).steps["load"].attempts) == 1


def test_an_outage_longer_than_the_removal_time_evicts_nobody(make_cluster, postgres):
    cluster = make_cluster()
    workers = cluster.start_many(2, concurrency=2)
    ids = {node.id for node in cluster.batch.nodes()}
    idle, writing = cluster.trap("before a"), cluster.trap("write 30")
    fixed = cluster.launch("note", run="fixed")
    movable = cluster.launch("spread", partitions=1, movable={"p0": True})
    idle.wait()
    writer = cluster.worker_at(writing)

    postgres.stop()
    writing.release()
    writer.wait_for_log("raised unexpected")  # it has tried for the whole removal time
    # One comes back late, as the last to reconnect always does.
    workers[0].freeze()
    postgres.start()
    workers[1].wait_for_log("heartbeat works again")
    workers[0].thaw()

    cluster.completes(movable)
    idle.release()
    assert cluster.ends(fixed).steps["a"].attempt == 1
    assert {node.id for node in cluster.batch.nodes()} == ids


def test_a_sweep_that_began_before_the_database_hung_evicts_nobody(make_cluster, mariadb):
    cluster = make_cluster("mysql")
    workers = cluster.start_many(2)
    ids = {node.id for node in cluster.batch.nodes()}
    past_removal = QUICK["batch_remove_after"] + QUICK["batch_heartbeat_interval"]

    def have_beaten_long_enough():
        return all(
            (node.heartbeat_at - node.started_at).total_seconds() > past_removal for node in cluster.batch.nodes()
        )

    wait_until(have_beaten_long_enough, what="both to have the right to judge")
    trap = cluster.trap("sweeping")
    (late,) = set(workers) - {cluster.worker_at(trap)}

    late.freeze()
    mariadb.process.freeze()
    time.sleep(past_removal)  # The outage's length is the input, and nothing can be seen while it lasts.
    mariadb.process.thaw()
    trap.release()
    cluster.trap("sweeping").wait()

    assert {node.id for node in cluster.batch.nodes()} == ids


def test_a_node_that_cannot_beat_gives_its_work_up_at_the_next_commit(make_cluster):
    cluster = make_cluster(conf={"batch_unreachable_after": 2, "batch_remove_after": 60})
    cluster.start_many(2)
    trap = cluster.trap("process 30")
    execution = cluster.launch("load")
    worker = cluster.worker_at(trap)

    with cluster.db.begin() as connection:
        connection.execute(sa.text("SELECT 1 FROM batch_node WHERE name = :name FOR UPDATE"), {"name": worker.name})
        wait_until(lambda: cluster.node_of(worker).silent_for > 2.5, what="its heartbeat to hang")
        trap.release()
        step = cluster.completes(execution).steps["load"]

    assert [(each.outcome, each.reason) for each in step.attempts] == [
        ("yielded", "the worker could not record its heartbeat")
    ]
    assert step.node_name != worker.name


def test_a_worker_that_starts_while_the_database_is_down_runs_its_other_tasks(make_cluster, postgres):
    cluster = make_cluster("postgresql", "redis")
    execution, trap = cluster.launch("load"), cluster.trap("own")
    postgres.stop()

    cluster.start(wait=False)
    cluster.batch.app.send_task("own", [str(cluster.folder), "own"])
    trap.wait()
    trap.release()
    postgres.start()

    cluster.completes(execution)


def test_a_job_run_outlives_a_database_restart(make_cluster, postgres):
    cluster = make_cluster(conf={"batch_remove_after": 60})
    cluster.start()
    trap = cluster.trap("process 30")
    runner = cluster.client("run", "load")
    trap.wait()

    postgres.restart()
    cluster.batch.close()
    wait_until(lambda: not any(node.session_closed for node in cluster.batch.nodes()), 20, "new sessions")
    trap.release()

    assert runner.wait() == 0
    cluster.completes(*cluster.batch.executions())


def test_messages_that_redis_loses_only_delay_their_units(make_cluster, redis_server):
    cluster = make_cluster("postgresql", "redis")
    queued = cluster.launch("spread", partitions=5)
    redis_server.flush()
    trap = cluster.trap("write 30")
    cluster.start()
    trap.wait()

    redis_server.flush()
    redis_server.kill()
    while_down = cluster.launch("load", run="2")
    trap.release()
    redis_server.start()
    cluster.start()  # Celery itself can exit when Redis dies under a worker that has prefetched messages

    cluster.completes(queued)
    cluster.completes(while_down)


def test_a_lost_message_is_made_up_for_while_other_messages_keep_coming(make_cluster, monkeypatch):
    cluster = make_cluster("postgresql", "redis")
    cluster.start(concurrency=2)
    runs = map(str, itertools.count(2))
    cluster.ends(cluster.launch("note", run=next(runs)))
    with monkeypatch.context() as patch:
        patch.setattr(cluster.batch.app, "send_task", lambda *args, **options: None)
        lost = cluster.launch("note")

    def ends_amid_traffic():
        cluster.ends(cluster.launch("note", run=next(runs)))
        return lost.status == "COMPLETED"

    wait_until(ends_amid_traffic, 20, "the unit to be found")


def test_a_process_that_dies_while_the_broker_is_down_is_noticed(make_cluster, redis_server):
    cluster = make_cluster("mysql", "redis")
    worker, trap = cluster.start(), cluster.trap("write 30")
    execution = cluster.launch("load")
    pid = trap.wait()
    redis_server.kill()
    worker.wait_for_log("Connection to broker lost")

    os.kill(pid, signal.SIGKILL)

    restart = cluster.is_lost(execution).restart()
    redis_server.start()
    cluster.completes(restart)


def test_losing_the_broker_cancels_no_step_that_came_from_the_database(make_cluster, redis_server):
    conf = {"batch_mode": "database", "worker_cancel_long_running_tasks_on_connection_loss": True}
    cluster = make_cluster("postgresql", "redis", conf=conf)
    worker, trap = cluster.start(), cluster.trap("write 30")
    execution = cluster.launch("spread", partitions=5)
    trap.wait()

    redis_server.kill()
    worker.wait_for_log("Connection to broker lost")
    redis_server.start()
    wait_until(lambda: worker.log().count("Connected to redis") == 2, what="the worker to reconnect")
    trap.release()

    cluster.completes(execution)


def test_a_frozen_broker_holds_up_no_launch(make_cluster, redis_server):
    cluster = make_cluster("sqlite", "redis")
    cluster.start()

    redis_server.process.freeze()
    try:
        execution = cluster.launch("abc")
    finally:
        redis_server.process.thaw()

    cluster.ends(execution)


@pytest.mark.parametrize("database", ["postgresql", "mysql", "sqlite"])
def test_duplicate_messages_run_a_unit_once(make_cluster, database):
    cluster = make_cluster(database, "redis", conf={"batch_rescue_after": 60})
    trap, execution = cluster.trap("process 30"), cluster.launch("load")
    with redis.Redis.from_url(cluster.config["conf"]["broker_url"]) as client:
        (message,) = client.lrange("celery", 0, -1)
        client.lpush("celery", message, message, message)
        workers = cluster.start_many(2, concurrency=2, args=["--prefetch-multiplier=1"])

        def refusals():
            return sum(worker.log().count("already claimed") for worker in workers)

        trap.wait()
        wait_until(lambda: refusals() == 3, what="the copies to be turned away")
        trap.release()
        cluster.ends(execution)
        client.lpush("celery", message)
        wait_until(lambda: refusals() == 4, what="the late copy to be turned away")

    assert cluster.completes(execution).steps["load"].attempt == 1


def test_a_step_that_outlasts_the_visibility_timeout_is_not_delivered_again(make_cluster):
    conf = {"task_acks_late": True, "broker_transport_options": {"visibility_timeout": 1}}
    cluster = make_cluster("postgresql", "redis", conf=conf)
    cluster.start()
    trap, execution = cluster.trap("write 30"), cluster.launch("load")
    trap.wait()

    with redis.Redis.from_url(cluster.config["conf"]["broker_url"]) as client:
        wait_until(lambda: not client.hlen("unacked") and not client.llen("celery"), 10, "Redis to hold no copy")
    trap.release()

    cluster.completes(execution)


def test_jobs_survive_a_restart_of_rabbitmq(make_cluster, rabbitmq):
    cluster = make_cluster("postgresql", "rabbitmq")
    worker, trap = cluster.start(), cluster.trap("write 30")
    running = cluster.launch("spread", partitions=5)
    trap.wait()

    rabbitmq.kill()
    while_down = cluster.launch("abc", run="2")
    trap.release()
    rabbitmq.start()

    cluster.completes(running)
    cluster.ends(while_down)
    assert (cluster.notes(), cluster.notes("2")) == (["after"], ["a", "b", "c"])
    assert worker.running


def test_a_step_that_outlasts_the_consumer_timeout_of_rabbitmq_completes(make_cluster, rabbitmq):
    conf = {"task_acks_late": True, "batch_unreachable_after": 1.5, "batch_remove_after": 1.5}
    cluster = make_cluster("mysql", "rabbitmq", conf=conf)
    setting = (
        "application:set_env(rabbit, consumer_timeout, {}), application:set_env(rabbit, channel_tick_interval, {})."
    )
    rabbitmq.control("eval", setting.format(5000, 200))
    try:
        worker, trap = cluster.start(), cluster.trap("write 10")
        execution = cluster.launch("spread", partitions=4)
        trap.wait()

        with pytest.raises(WaitTimeout):
            execution.wait(6)
        trap.release()

        cluster.completes(execution, timeout=20)
        assert worker.running and "PRECONDITION_FAILED" not in worker.log()
    finally:
        rabbitmq.control("eval", setting.format(1_800_000, 60_000))


@pytest.mark.parametrize(("before", "after"), [("broker", "database"), ("database", "broker")])
def test_a_mode_switch_in_mid_job_strands_nothing(make_cluster, before, after):
    cluster = make_cluster("postgresql", "redis", conf={"batch_mode": before})
    old, trap = cluster.start(), cluster.trap("write 30")
    execution = cluster.launch("spread", partitions=5)
    trap.wait()

    old.terminate()
    old.wait_for_log("Warm shutdown")
    trap.release()
    old.wait()
    cluster.start(conf={"batch_mode": after} | ({"broker_url": "batch://"} if after == "database" else {}))

    cluster.completes(execution)
    assert cluster.notes() == ["after"]
