"""Workers that are configured as people configure Celery."""

import pytest

from tests.support.waiting import wait_until

MEDIA = {"videos": {"exchange": "media", "exchange_type": "topic", "routing_key": "video.#"}}
NO_RESCUE = {"batch_rescue_after": 600}


def test_a_route_that_names_no_queue(make_cluster):
    cluster = make_cluster("postgresql", "redis", conf={"task_routes": {"*": {"priority": 5}}})
    cluster.start()

    cluster.ends(cluster.launch("abc"))


@pytest.mark.parametrize(("mode", "queue"), [("broker", None), ("database", None), ("broker", "far")])
def test_a_route_by_exchange_holds_for_steps_that_name_no_queue(make_cluster, mode, queue):
    routes = {"*": {"exchange": "media", "routing_key": "video.encode"}}
    conf = {"task_queues": MEDIA, "task_routes": routes, "batch_mode": mode} | NO_RESCUE
    cluster = make_cluster("postgresql", "redis", conf=conf, queue=queue)
    workers = {None: cluster.start(args=["--queues=videos"]), "far": cluster.start(args=["--queues=far"])}

    assert {step.node_name for step in cluster.ends(cluster.launch("abc")).steps} == {workers[queue].name}


@pytest.mark.parametrize(
    "limit",
    [
        {"args": ["--time-limit=2"]},
        {"args": ["--soft-time-limit=2"]},
        {"conf": {"task_annotations": {"*": {"time_limit": 2}}}},
    ],
    ids=["hard", "soft", "annotation"],
)
def test_a_long_chunk_step_yields_before_any_limit_of_the_worker(make_cluster, limit):
    cluster = make_cluster()
    cluster.start(**limit)

    execution = cluster.completes(cluster.launch("load", rows=400, pause=0.005), rows=400)

    assert {attempt.outcome for attempt in execution.steps["load"].attempts} == {"yielded"}


@pytest.mark.parametrize("mode", ["broker", "database"])
def test_rate_limits_for_all_tasks_hold_up_no_launch_and_no_step(make_cluster, mode):
    limits = {"task_default_rate_limit": "1/h", "task_annotations": {"*": {"rate_limit": "1/h"}}}
    cluster = make_cluster("postgresql", "redis", conf=limits | {"batch_mode": mode}, time_limit=60)
    cluster.start()

    for run in "12":
        cluster.batch.jobs["abc"].s(cluster.params(run)).delay()

    wait_until(lambda: len(cluster.batch.executions(status="COMPLETED")) == 2, what="both jobs")


def test_autoscale_grows_for_work_from_the_database(make_cluster):
    cluster = make_cluster()
    cluster.start(args=["--autoscale=3,1"])
    traps = [cluster.trap(f"before p{number}") for number in range(3)]

    execution = cluster.launch("fan")

    wait_until(lambda: all(trap.sprung for trap in traps), 20, "three partitions at once")
    for trap in traps:
        trap.release()
    cluster.ends(execution)


@pytest.mark.parametrize("mode", ["broker", "database"])
def test_on_redis_a_higher_priority_runs_first(make_cluster, mode):
    cluster = make_cluster("postgresql", "redis", conf={"batch_mode": mode} | NO_RESCUE)
    for name, priority in {"load": 1, "count": 5, "patient": 20}.items():
        cluster.batch.jobs[name].graph["steps"][name]["priority"] = priority
    cluster.trap("patient", error="only the order matters")
    launched = [cluster.launch(name, rows=1) for name in ("note", "load", "count", "patient")]

    cluster.start(args=["--prefetch-multiplier=1"])

    order = sorted(launched, key=lambda execution: execution.wait(60).started_at)
    assert [execution.job_name for execution in order] == ["patient", "count", "load", "note"]


@pytest.mark.parametrize("database", ["postgresql", "sqlite"])
def test_a_higher_priority_overtakes_a_long_plan_that_is_under_way(make_cluster, database):
    cluster = make_cluster(database)
    cluster.batch.jobs["note"].graph["steps"]["a"]["priority"] = 5
    cluster.start(concurrency=1)
    plan = cluster.launch("spread", rows=20_000, partitions=2_000, pause=0.01)
    wait_until(lambda: len(cluster.numbers()) > 50, what="the plan to get going")

    cluster.ends(cluster.launch("note", run="2"))

    assert plan.status == "STARTED"


def test_a_gevent_worker_sweeps_while_it_runs_a_step(make_cluster):
    pytest.importorskip("gevent")
    cluster = make_cluster(transferable=True)
    doomed, first, second = cluster.start(), cluster.trap("process 30"), cluster.trap("before a")
    execution = cluster.launch("load")
    first.wait()
    green = cluster.start(pool="gevent", concurrency=2, forked=False)
    held = cluster.launch("note", run="2")
    second.wait()

    doomed.kill()

    cluster.completes(execution)
    second.release()
    cluster.ends(held)
    assert "ERROR" not in green.log()


def test_frequent_heartbeats_never_tell_a_healthy_step_to_stop(workers, sqlite_url):
    environment = {"BATCH_DATABASE_URL": sqlite_url, "BATCH_HEARTBEAT_INTERVAL": 0.002}
    worker = workers.start("tests.cluster.polling_app", env=environment)

    assert "was told to stop 0 times" in worker.wait_for_log("was told to stop")


def test_a_router_that_fails_on_our_task_leaves_steps_on_the_default_queue(make_cluster):
    conf = {"task_routes": ["tests.cluster.routers.by_tenant"]} | NO_RESCUE
    cluster = make_cluster("postgresql", "redis", conf=conf)
    cluster.start()

    cluster.ends(cluster.launch("abc"), timeout=20)


def test_a_route_by_routing_key_alone_goes_through_the_default_exchange(make_cluster):
    queues = MEDIA | {"other": {"exchange": "media", "exchange_type": "topic", "routing_key": "other.#"}}
    routes = {"*": {"routing_key": "video.encode"}}
    cluster = make_cluster(conf={"task_queues": queues, "task_default_queue": "other", "task_routes": routes})
    cluster.start(args=["--queues=videos"])

    cluster.ends(cluster.launch("abc"), timeout=20)


def test_on_redis_steps_of_a_low_priority_get_their_turn_beside_a_backlog_of_other_tasks(make_cluster):
    cluster = make_cluster("postgresql", "redis", conf={"urgent": True})
    for _ in range(2000):
        cluster.batch.app.send_task("nap", [0.04])
    cluster.start(args=["--prefetch-multiplier=1"])

    cluster.ends(cluster.launch("fan", partitions=30), timeout=45)
