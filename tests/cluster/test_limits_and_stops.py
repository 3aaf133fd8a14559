"""Time limits, revoke, terminate and stop, on real workers."""

import os
import signal

import pytest

from tests.support.waiting import wait_until


@pytest.mark.parametrize(("broker", "limit"), [("redis", "time_limit"), (None, "soft_time_limit")])
def test_a_steps_own_time_limit_fails_it_and_is_no_takeover(make_cluster, broker, limit):
    cluster = make_cluster("postgresql", broker, transferable=True, **{limit: 3})
    cluster.start(concurrency=2)  # Celery takes seconds to replace a process
    cluster.trap("write 10")

    execution = cluster.ends(cluster.launch("load", rows=20), "FAILED")

    assert "TimeLimitExceeded" in execution.error.type
    assert (execution.error.step, execution.steps["load"].attempt) == ("load", 1)
    assert cluster.numbers() == list(range(10))
    cluster.completes(execution.restart(), rows=20)


def test_a_time_limit_between_the_two_commits_loses_no_count(make_cluster):
    cluster = make_cluster("sqlite", data="postgresql", time_limit=3)
    cluster.start(concurrency=2)  # Celery takes seconds to replace a process
    cluster.trap("second commit of 10")

    execution = cluster.ends(cluster.launch("load", rows=30), "FAILED")

    assert (execution.error.type, execution.counts.written) == ("TimeLimitExceeded", 20)
    cluster.completes(execution.restart(), rows=30)


def test_a_soft_time_limit_between_the_two_commits_disowns_no_write(make_cluster):
    cluster = make_cluster("sqlite", data="sqlite")
    cluster.start()

    def runs_out_of_time(job, place):
        trap, execution = cluster.trap(place), cluster.launch(job)
        os.kill(trap.wait(), signal.SIGUSR1)  # what the pool sends when the time is up
        return execution.wait(60)

    routed, chunks = runs_out_of_time("routed", "second commit of a"), runs_out_of_time("load", "second commit of 10")

    assert (routed.status, cluster.notes()) == ("COMPLETED", ["a", "b"])
    assert (cluster.ends(chunks, "FAILED").error.type, chunks.counts.written) == ("SoftTimeLimitExceeded", 20)
    cluster.completes(chunks.restart())


@pytest.mark.parametrize(("broker", "limit"), [(None, "task_soft_time_limit"), ("redis", "task_time_limit")])
def test_long_steps_yield_before_the_apps_time_limit(make_cluster, broker, limit):
    cluster = make_cluster("postgresql", broker, conf={limit: 4})
    cluster.start(concurrency=2)

    chunks = cluster.launch("load", rows=200, pause=0.02)
    repeats = cluster.launch("count", run="2", rows=50, pause=0.02)

    for execution, rows in [(chunks, 200), (repeats, 50)]:
        attempts = cluster.completes(execution, rows).steps[0].attempts
        assert {(attempt.outcome, attempt.reason) for attempt in attempts} == {
            ("yielded", "the task was nearing the app's time limit of 4 s")
        }


def test_a_step_that_resumes_from_its_start_has_the_apps_time_limit_for_each_chunk(make_cluster):
    cluster = make_cluster("postgresql", conf={"task_time_limit": 3})
    cluster.start(concurrency=2)
    cluster.trap("write 200")

    slow = cluster.launch("from_start", rows=200, pause=0.02)
    stuck = cluster.launch("from_start", run="2", rows=300)

    assert cluster.completes(slow, 200).steps[0].attempts == []
    assert (cluster.ends(stuck, "FAILED").error.type, stuck.counts.written) == ("SoftTimeLimitExceeded", 200)


def test_a_tasklet_that_cannot_yield_fails_at_the_apps_time_limit(make_cluster):
    cluster = make_cluster("sqlite", conf={"task_time_limit": 2}, transferable=True)
    cluster.start()
    cluster.trap("a")

    execution = cluster.ends(cluster.launch("note"), "FAILED")

    assert execution.error.type == "TimeLimitExceeded" and "2" in execution.error.message
    assert cluster.notes() == []


@pytest.mark.parametrize(
    ("database", "broker", "signum"),
    [("postgresql", "redis", "SIGTERM"), ("sqlite", None, "SIGKILL")],
)
def test_terminate_stops_the_job_and_is_no_takeover(make_cluster, database, broker, signum):
    cluster = make_cluster(database, broker, transferable=True)
    cluster.start(concurrency=2)  # Celery takes seconds to replace a process
    trap, execution = cluster.trap("write 30"), cluster.launch("load")
    trap.wait()

    cluster.batch.app.control.revoke(execution.steps["load"].task_id, terminate=True, signal=signum)

    assert cluster.ends(execution, "STOPPED").steps["load"].attempt == 1
    assert cluster.numbers() == list(range(30))
    cluster.completes(execution.restart())


def test_terminate_on_the_threads_pool_stops_the_job_at_its_next_commit(make_cluster):
    cluster = make_cluster("sqlite")
    cluster.start(pool="threads")
    trap, execution = cluster.trap("write 30"), cluster.launch("load")
    trap.wait()

    cluster.batch.app.control.revoke(execution.steps["load"].task_id, terminate=True)
    wait_until(lambda: execution.status == "STOPPING")
    trap.release()

    cluster.ends(execution, "STOPPED")
    assert wait_until(lambda: execution.history[1:])[0].by == "Celery's terminate"
    cluster.completes(execution.restart())


def test_revoke_stops_a_step_that_is_queued_and_leaves_one_that_is_running(make_cluster):
    cluster = make_cluster("postgresql", "redis", conf={"batch_rescue_after": 60})
    control, worker, trap = cluster.batch.app.control, cluster.start(), cluster.trap("write 30")
    running = cluster.launch("load")
    trap.wait()
    queued = cluster.launch("note")
    (task,) = wait_until(lambda: (control.inspect([worker.name]).reserved() or {}).get(worker.name), what="a message")

    control.revoke([task["id"], running.steps["load"].task_id], reply=True, limit=1, timeout=30)
    trap.release()

    cluster.completes(running)
    cluster.ends(queued, "STOPPED")
    assert cluster.notes() == []
    cluster.ends(queued.restart())


def test_stop_reaches_running_and_queued_partitions(make_cluster):
    cluster = make_cluster("mysql")
    cluster.start(concurrency=2)
    traps = [cluster.trap("write 10"), cluster.trap("process 60")]
    execution = cluster.launch("spread", rows=200, partitions=4)
    for trap in traps:
        trap.wait()

    execution.stop()
    for trap in traps:
        trap.release()

    assert cluster.ends(execution, "STOPPED").steps["load"].partition_statuses == {"STOPPED": 4}
    assert (cluster.numbers(), cluster.notes()) == ([*range(20), *range(50, 70)], [])
    cluster.completes(execution.restart(), rows=200)


@pytest.mark.parametrize("data", [None, "sqlite"])
def test_a_job_that_is_stopped_while_its_owner_dies_ends_stopped(make_cluster, data):
    cluster = make_cluster(data=data, transferable=True)
    cluster.start(concurrency=2)  # Celery takes seconds to replace a process
    trap, execution = cluster.trap("second commit of 30" if data else "write 40"), cluster.launch("load")
    pid = trap.wait()

    execution.stop()
    os.kill(pid, signal.SIGKILL)

    assert cluster.ends(execution, "STOPPED").counts.written == 40
    cluster.completes(execution.restart())
