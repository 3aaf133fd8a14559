"""`database=`: the data commits first and the repository second, and a fault can come between the two."""

import os
import signal

import pytest
import sqlalchemy as sa

from tests.cluster.intervals import EARLY_REMOVAL
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

PAIRS = [("postgresql", "mysql"), ("mysql", "sqlite"), ("sqlite", "postgresql")]


@pytest.mark.parametrize(("repository", "data"), PAIRS)
def test_a_kill_before_or_between_the_commits_repeats_nothing(make_cluster, repository, data):
    cluster = make_cluster(repository, data=data, transferable=True)
    cluster.start(concurrency=6)
    places = ["second commit of plan", "first commit of 10", "second commit of 30", "second commit of 90"]
    kill_them = cluster.kill_at(*places, "second commit of after")
    execution = cluster.launch("spread", partitions=2)

    kill_them()

    cluster.completes(execution)
    assert cluster.notes() == ["after"]
    assert execution.job_state == {"written": 100, "after": ["written"]}


@pytest.mark.parametrize(("repository", "data"), PAIRS)
def test_a_lost_step_that_may_not_move_ends_with_what_its_own_database_holds(make_cluster, repository, data):
    cluster = make_cluster(repository, data=data)
    cluster.start(concurrency=3)
    trap = cluster.trap("second commit of 30")
    execution = cluster.launch("load")

    os.kill(trap.wait(), signal.SIGKILL)

    assert cluster.is_lost(execution).counts.written == 40
    assert cluster.numbers() == list(range(40))
    assert cluster.completes(execution.restart()).counts.written == 60

    trap = cluster.trap("second commit of b")
    execution = cluster.launch("abc")
    os.kill(trap.wait(), signal.SIGKILL)

    # It had finished there, so nothing was lost.
    assert cluster.ends(execution).job_state["c"] == ["a", "b"]
    assert cluster.notes() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("repository", "data", "place"),
    [
        ("postgresql", "mysql", "first commit of 30"),
        ("postgresql", "sqlite", "second commit of 30"),
        ("mysql", "postgresql", "second commit of 30"),
    ],
)
def test_a_frozen_owner_is_shut_out_of_both_databases(make_cluster, repository, data, place):
    cluster = make_cluster(repository, data=data, conf=EARLY_REMOVAL, transferable=True)
    cluster.start_many(2)
    trap = cluster.trap(place)
    execution = cluster.launch("load", tally=True)
    frozen = cluster.worker_at(trap)

    frozen.freeze()

    cluster.completes(execution)
    trap.release()
    frozen.thaw()
    frozen.wait_for_log("succeeded")
    cluster.completes(execution)


def test_a_frozen_owner_is_evicted_although_every_slot_waits_for_its_lock(make_cluster):
    cluster = make_cluster("postgresql", data="postgresql", conf=EARLY_REMOVAL, transferable=True)
    cluster.start_many(2)
    holder, waiter = cluster.trap("write 30"), cluster.trap("process 50")
    execution = cluster.launch("spread", partitions=2, tally=True)
    waiter.wait()

    cluster.worker_at(holder).freeze()
    waiter.release()

    cluster.completes(execution, timeout=30)


def test_a_frozen_owner_that_lost_its_session_is_evicted_by_its_successor(make_cluster, postgres):
    cluster = make_cluster("postgresql", data="mysql", conf={"batch_remove_after": 300}, transferable=True)
    cluster.start_many(2)
    trap = cluster.trap("write 30")
    execution = cluster.launch("load", tally=True)

    cluster.worker_at(trap).freeze()
    postgres.restart()

    cluster.completes(execution, timeout=30)


def test_an_owner_frozen_while_it_raises_the_fence_holds_no_lock(make_cluster):
    cluster = make_cluster("postgresql", data="postgresql", conf=EARLY_REMOVAL, transferable=True)
    cluster.start_many(2)
    trap = cluster.trap("raising the fence")
    execution = cluster.launch("load")

    cluster.worker_at(trap).freeze()

    cluster.completes(execution, timeout=30)


def test_a_step_waits_for_its_database_to_come_back(make_cluster, mariadb):
    cluster = make_cluster("postgresql", data="mysql", conf={"batch_remove_after": 60}, transferable=True)
    cluster.start()
    trap = cluster.trap("write 30")
    mariadb.stop()
    execution = cluster.launch("load")
    wait_until(lambda: execution.status != "STARTING", what="the step to start")

    mariadb.start()
    wait_until(lambda: trap.sprung or not execution.status.is_running, what="the step to get going")
    mariadb.kill()
    trap.release()
    mariadb.start()

    cluster.completes(execution)


def test_a_first_connection_that_falls_silent_is_not_taken_for_a_misnamed_database(make_cluster):
    cluster = make_cluster("sqlite", data="postgresql", conf={"batch_unreachable_after": 2, "batch_remove_after": 2})
    with Proxy(cluster.config["options"]["database"]) as proxy:
        cluster.config["options"]["database"] = proxy.url
        struck = proxy.when(b"pg_backend_pid", "stall")
        cluster.start()

        cluster.completes(cluster.launch("load"))
        assert struck.is_set()


def test_a_misnamed_database_fails_the_step_and_names_the_option(make_cluster):
    cluster = make_cluster("sqlite", data="postgresql", conf={"batch_unreachable_after": 2, "batch_remove_after": 2})
    url = sa.make_url(cluster.config["options"]["database"]).set(database="misnamed", password="hunter2")
    cluster.config["options"]["database"] = url.render_as_string(hide_password=False)
    worker = cluster.start()

    error = cluster.ends(cluster.launch("load"), "FAILED").error

    assert "misnamed" in error.message and "the database= of step 'load'" in error.message
    assert "hunter2" not in f"{error!r} {worker.log()}"
