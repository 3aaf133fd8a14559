"""Signals on real workers, through kills."""

import json
import os
import signal

import pytest

from tests.alerts.support import errands_in
from tests.support.commands import Commands
from tests.support.waiting import wait_until

APP = "tests.alerts.app"


def with_receivers(cluster, **options):
    return cluster.joined(
        cluster.workers.start(APP, env={"CLUSTER": json.dumps(cluster.config)}, wait=False, **options)
    )


def heard(cluster):
    path = cluster.folder / "heard"
    return path.read_text().splitlines() if path.exists() else []


def hears(cluster, line):
    wait_until(lambda: line in heard(cluster), what=f"a receiver to hear {line!r}")


@pytest.mark.parametrize(("repository", "broker"), [("postgresql", None), ("mysql", "redis")])
def test_a_killed_worker_under_a_step_that_is_not_transferable_reaches_a_receiver(make_cluster, repository, broker):
    cluster = make_cluster(repository, broker, conf={"batch_unreachable_after": 2, "batch_remove_after": 2})
    victim, in_step, in_receiver = with_receivers(cluster), cluster.trap("a"), cluster.trap("job_failed")
    execution = cluster.launch("note")
    in_step.wait()
    victim.kill()

    # The worker that finds the loss has no receivers, and leaves the signal to one that has.
    sweeper = cluster.start()
    cluster.is_lost(execution)
    wait_until(lambda: any("ERROR" in line and "not transferable" in line for line in sweeper.log().splitlines()))
    with_receivers(cluster, args=["--queues=elsewhere"])
    os.kill(in_receiver.wait(), signal.SIGKILL)

    hears(cluster, "job_failed note OwnerLost")
    wait_until(lambda: not errands_in(cluster.batch))
    assert heard(cluster) == ["job_failed note OwnerLost"]


@pytest.mark.parametrize("broker", [None, "redis"])
def test_signals_do_not_wait_for_a_long_plan(make_cluster, broker):
    cluster = make_cluster("postgresql", broker)
    with_receivers(cluster, concurrency=2)
    in_step = cluster.trap("before polled")  # A step from the database holds one slot throughout.
    cluster.batch.launch("polled", cluster.params(run="2"))
    in_step.wait()
    plan = cluster.batch.launch("long", cluster.params(partitions=400, pause=0.05))
    wait_until(cluster.notes, what="the plan to be under way")

    # No worker takes its step, and this process has no receivers.
    cluster.batch.launch("slow", cluster.params())
    wait_until(lambda: any(line.startswith("job_late slow") for line in heard(cluster)), what="job_late")
    cluster.launch("note").stop()

    wait_until(lambda: len(heard(cluster)) > 1, what="the end of a job to be heard")
    assert plan.status == "STARTED"


@pytest.mark.parametrize(("repository", "pool"), [("mysql", "prefork"), ("sqlite", "solo")])
def test_a_step_that_hangs_in_the_only_slot_is_reported_late(make_cluster, repository, pool):
    cluster = make_cluster(repository)
    with_receivers(cluster, concurrency=1, pool=pool)
    in_step = cluster.trap("before polled")
    hanging = cluster.batch.launch("polled", cluster.params())
    in_step.wait()
    cluster.batch.launch("slow", cluster.params())

    hears(cluster, "job_late slow STARTING")
    assert hanging.status == "STARTED"
    in_step.release()
    hears(cluster, "job_completed polled COMPLETED")
    assert len(heard(cluster)) == 2


def test_a_receiver_beside_a_forking_pool_shares_nothing_with_the_main_process(make_cluster):
    cluster = make_cluster("postgresql")
    worker = with_receivers(cluster, concurrency=1)
    in_step, in_receiver = cluster.trap("before polled"), cluster.trap("job_late")
    cluster.batch.launch("polled", cluster.params())
    in_step.wait()
    cluster.batch.launch("slow", cluster.params())

    assert in_receiver.wait() not in (worker.pid, in_step.wait())
    os.kill(in_receiver.wait(), signal.SIGKILL)
    in_step.release()
    hears(cluster, "job_late slow STARTING")


def test_a_commands_own_worker_sends_every_signal_before_it_ends(make_cluster):
    cluster = make_cluster("sqlite")
    in_receiver = cluster.trap("job_completed")
    with Commands(APP, cluster.folder, CLUSTER=json.dumps(cluster.config)) as commands:
        command = commands.start("run", "night", "run=1", f"folder={cluster.folder}", "--workers", 2)
        in_receiver.wait()
        hears(cluster, "job_completed night COMPLETED")
        assert command.running
        in_receiver.release()
        assert command.result().code == 0

    assert heard(cluster) == ["job_completed night COMPLETED", "job_completed note COMPLETED"]
