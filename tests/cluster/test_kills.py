"""kill -9 of a pool process, a worker, every worker and a launcher, at chosen moments."""

import os
import signal

import pytest

from batch_celery import AlreadyRunning
from tests.cluster.intervals import EARLY_REMOVAL
from tests.support.waiting import wait_until


@pytest.mark.parametrize(("database", "broker"), [("postgresql", "redis"), ("mysql", None), ("sqlite", None)])
def test_a_killed_pool_process_is_taken_over_from_the_checkpoint(make_cluster, database, broker):
    cluster = make_cluster(database, broker, transferable=True)
    worker = cluster.start(concurrency=4)
    kill_them = cluster.kill_at("write 30", "process 50", "first commit of 70")
    execution = cluster.launch("load")

    kill_them()

    step = cluster.completes(execution).steps["load"]
    assert [attempt.outcome for attempt in step.attempts] == ["lost"] * 3
    assert (step.attempt, step.counts.commits) == (4, 10)
    assert len({step.task_id, *(attempt.task_id for attempt in step.attempts)}) == 4
    assert worker.running


@pytest.mark.parametrize(("database", "broker"), [("pgbouncer", "redis"), ("sqlite", None)])
def test_a_killed_workers_job_moves_and_the_other_workers_job_is_untouched(make_cluster, database, broker):
    cluster = make_cluster(database, broker, transferable=True)
    survivor, other_trap = cluster.start(), cluster.trap("before a")
    other = cluster.launch("note", run="other")
    other_trap.wait()
    doomed, trap = cluster.start(conf={"batch_rescue_after": 0.5}), cluster.trap("write 30")
    execution = cluster.launch("load")
    assert cluster.worker_at(trap) is doomed

    doomed.kill()
    wait_until(lambda: execution.steps["load"].attempts, what="the loss to be noticed")
    other_trap.release()

    step = cluster.completes(execution).steps["load"]
    assert step.node_name == survivor.name
    assert doomed.name in step.attempts[0].reason
    assert cluster.ends(other).steps["a"].attempt == 1
    assert cluster.notes("other") == ["a"]


@pytest.mark.parametrize(("database", "broker"), [("mysql", "redis"), ("sqlite", "redis")])
def test_after_every_worker_is_killed_a_new_one_finishes_or_fails_their_work(make_cluster, database, broker):
    cluster = make_cluster(database, broker, conf={"batch_mode": "database"} if database == "sqlite" else {})
    doomed = cluster.start_many(2)
    traps = [cluster.trap("process 10"), cluster.trap("process 60")]
    execution = cluster.launch("spread", rows=200, partitions=4, movable={"p0": True})
    assert {cluster.worker_at(trap) for trap in traps} == set(doomed)

    for worker in doomed:
        worker.kill()
    cluster.start()

    assert cluster.is_lost(execution).error.partition == "p1"
    statuses = {each.partition: each.status for each in execution.steps["load"].partitions}
    assert statuses == {"p0": "COMPLETED", "p1": "FAILED", "p2": "COMPLETED", "p3": "COMPLETED"}
    assert cluster.numbers() == [*range(60), *range(100, 200)]
    assert cluster.notes() == []

    restart = cluster.completes(execution.restart(), rows=200)
    assert restart.steps["load"].counts.written == 40
    assert (restart.steps["load"].exit_code, restart.job_state["written"]) == ("COMPLETED AND ADDED UP", 200)
    assert cluster.notes() == ["after"]


def test_killing_only_the_main_process_loses_nothing(make_cluster):
    cluster = make_cluster(transferable=True)
    cluster.start_many(2)
    trap = cluster.trap("write 30")
    execution = cluster.launch("load", tally=True)

    cluster.worker_at(trap).send_signal(signal.SIGKILL)

    cluster.completes(execution)


def test_on_default_settings_postgresql_moves_work_long_before_the_node_is_removed(make_cluster):
    cluster = make_cluster(quick=False, transferable=True)
    cluster.start_many(2)
    trap = cluster.trap("write 30")
    execution = cluster.launch("load")
    doomed = cluster.worker_at(trap)

    doomed.kill()

    (attempt,) = cluster.completes(execution).steps["load"].attempts
    assert "lost its database session" in attempt.reason
    assert cluster.status_of(doomed) == "UNREACHABLE"


def test_a_lost_step_takes_no_transition_but_a_fail(make_cluster):
    cluster = make_cluster("sqlite")
    cluster.start(concurrency=3)
    for job, handled in [("routed", []), ("handled", ["alert"])]:
        trap = cluster.trap("a")
        execution = cluster.launch(job, run=job)

        os.kill(trap.wait(), signal.SIGKILL)

        cluster.is_lost(execution)
        assert cluster.notes(job) == handled
        cluster.ends(execution.restart())
        assert cluster.notes(job) == ["a", *handled, "b"]


def test_a_job_survives_a_death_in_the_partitioner_a_partition_the_aggregation_and_the_next_step(make_cluster):
    cluster = make_cluster("postgresql", "redis", transferable=True)
    cluster.start(concurrency=6)
    kill_them = cluster.kill_at("plan", "first commit of plan", "write 30", "aggregate", "after")
    execution = cluster.launch("spread", partitions=10)

    kill_them()

    assert len(cluster.completes(execution).steps["load"].partitions) == 10
    assert execution.job_state["written"] == 100
    assert cluster.notes() == ["after"]


def test_a_step_that_always_kills_its_process_fails_after_a_few_takeovers(make_cluster):
    cluster = make_cluster(conf={"batch_max_takeovers": 2}, transferable=True)
    cluster.start(concurrency=4)

    execution = cluster.ends(cluster.launch("load", fatal=35), "FAILED")

    assert execution.error.type == "OwnerLost"
    assert "3 losses in a row without a commit" in execution.error.message
    assert execution.steps["load"].attempt == 3
    assert cluster.numbers() == list(range(30))
    (cluster.folder / "mended").touch()
    cluster.completes(execution.restart())


def test_takeovers_that_make_progress_are_not_capped(make_cluster):
    cluster = make_cluster("sqlite", conf={"batch_max_takeovers": 1}, transferable=True)
    cluster.start(concurrency=4)
    kill_them = cluster.kill_at("write 10", "write 20", "write 30")
    execution = cluster.launch("load")

    kill_them()

    cluster.completes(execution)


@pytest.mark.parametrize("data", [None, "sqlite"])
def test_a_takeover_keeps_the_skips_the_allowance_and_the_idempotency_key(make_cluster, data):
    cluster = make_cluster(data=data, transferable=True)
    cluster.start(concurrency=3)
    kill_them = cluster.kill_at("second commit of 10" if data else "write 10", "write 30")
    execution = cluster.launch("picky", bad=[15, 35, 55], keys=True)

    kill_them()

    assert cluster.ends(execution, "FAILED").error.type == "SkipLimitExceeded"
    assert [skipped.item for skipped in execution.skips()] == ["15", "35"]
    assert cluster.numbers() == [number for number in range(50) if number not in (15, 35)]
    calls = (cluster.folder / "keys").read_text().splitlines()
    assert len(calls) > len(set(calls)) == len({call.split()[1] for call in calls}) == 5


def test_a_launcher_that_dies_before_it_publishes_still_gets_its_job_run(make_cluster):
    cluster = make_cluster("postgresql", "redis")
    cluster.start()
    trap = cluster.trap("message")
    launcher = cluster.client("launch", "load")
    trap.wait()

    launcher.kill()

    cluster.completes(*cluster.batch.executions())


@pytest.mark.parametrize("database", ["postgresql", "mysql", "sqlite"])
def test_a_killed_job_run_is_restarted_by_running_it_again(make_cluster, database):
    cluster = make_cluster(database, conf=EARLY_REMOVAL, transferable=True)
    job, trap = cluster.batch.jobs["load"], cluster.trap("process 30")
    runner = cluster.client("run", "load")
    trap.wait()
    with pytest.raises(AlreadyRunning):
        job.run(cluster.params())

    runner.kill()

    def run_again():
        try:
            return job.run(cluster.params())
        except AlreadyRunning:
            return None

    assert cluster.completes(wait_until(run_again, what="the dead run to be noticed")).counts.written == 70
    first = cluster.batch.executions()[-1]
    assert (first.status, first.error.type) == ("FAILED", "OwnerLost")
    assert cluster.batch.nodes() == []


def test_a_worker_fails_a_killed_job_run_instead_of_taking_it_over(make_cluster):
    cluster = make_cluster(transferable=True)
    cluster.start()
    trap = cluster.trap("write 30")
    runner = cluster.client("run", "spread", partitions=4, rows=80)
    trap.wait()

    runner.kill()

    execution = cluster.ends(*cluster.batch.executions(), "FAILED")
    assert "job.run" in execution.error.message
    assert cluster.numbers() == list(range(30))
    cluster.completes(execution.restart(), rows=80)


def test_pool_processes_are_replaced_while_the_worker_uses_sqlite(make_cluster):
    cluster = make_cluster("sqlite")
    cluster.start(concurrency=2, args=["--max-tasks-per-child=1"])

    executions = [cluster.launch("abc", run=str(run)) for run in range(5)]

    steps = [step for execution in executions for step in cluster.ends(execution).steps]
    assert {step.attempt for step in steps} == {1}
    assert len({step.pid for step in steps}) >= 5
    assert all(cluster.notes(str(run)) == ["a", "b", "c"] for run in range(5))
    with cluster.db.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
