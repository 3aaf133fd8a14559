"""Workers with different versions of a job, side by side."""

import json

import pytest
import sqlalchemy as sa

from batch_celery import Partitioned, Tasklet
from tests.support.cluster_jobs import note
from tests.support.waiting import wait_until


def waits_for_code(execution, step):
    cause = f"Step {step!r} is waiting, because the live workers have a version of job {execution.job_name!r} without"
    wait_until(lambda: any(cause in each for each in execution.waiting_for), what="the cause")


@pytest.mark.parametrize(
    ("database", "broker"), [("postgresql", "redis"), ("postgresql", None), ("mysql", None), ("sqlite", None)]
)
def test_a_step_waits_for_a_worker_that_has_it(make_cluster, database, broker):
    cluster = make_cluster(database, broker)
    lacking = cluster.start(without=["b"])

    execution = cluster.launch("abc")

    waits_for_code(execution, "b")
    cluster.ends(cluster.launch("note", run="2"))
    having = cluster.start(without=["a", "c"])
    steps = cluster.ends(execution).steps
    assert [(step.node_name, step.attempt) for step in steps] == [
        (lacking.name, 1),
        (having.name, 1),
        (lacking.name, 1),
    ]
    assert cluster.notes() == ["a", "b", "c"]


@pytest.mark.parametrize("broker", ["redis", None])
def test_a_step_that_has_been_partitioned_is_another_step(make_cluster, broker):
    cluster = make_cluster("postgresql", broker)
    cluster.start()
    job = cluster.batch.job("other", Partitioned(Tasklet("a", note), lambda ctx, _: {"p": {}}))
    job.name = "note"

    execution = job.launch(cluster.params())

    waits_for_code(execution, "a")
    cluster.ends(cluster.launch("abc", run="2"))
    assert cluster.ends(execution.stop(), "STOPPED").steps["a"].attempt == 0


def test_a_stop_ends_a_step_that_no_worker_has_even_if_only_a_worker_can_end_it(make_cluster):
    cluster = make_cluster("sqlite", data="sqlite", transferable=True)
    old, trap = cluster.start(), cluster.trap("before b")
    execution = cluster.launch("abc")
    trap.wait()
    old.kill()
    cluster.start(without=["b"])
    waits_for_code(execution, "b")

    error = cluster.ends(execution.stop(), "FAILED").error

    assert "has no tasklet step named 'b'" in error.message


def test_the_row_of_a_0_1_0_worker_opens_but_the_worker_is_not_counted_on(make_cluster):
    cluster = make_cluster()
    execution = cluster.launch("abc")
    row = "'old', 'old@host', 1, true, 'ACTIVE', 1, 0, '[\"celery\"]', true, :jobs, NULL, now(), now()"
    with cluster.db.begin() as connection:
        connection.execute(sa.text(f"INSERT INTO batch_node VALUES ({row})"), {"jobs": json.dumps(["abc", "load"])})

    assert cluster.batch.nodes()[0].jobs == ["abc", "load"]
    # It cannot claim from migrated tables, so taking it for able would hide why the job waits.
    assert any("because" in each for each in execution.waiting_for)


@pytest.mark.parametrize(("database", "broker"), [("postgresql", "redis"), ("mysql", None), ("sqlite", None)])
def test_a_pipeline_with_a_new_member_waits_for_the_busy_worker_that_has_it(make_cluster, database, broker):
    cluster = make_cluster(database, broker, conf={"pipeline": ["note", "load"]})
    new, trap = cluster.start(), cluster.trap("before b")
    cluster.launch("abc", run="2")
    trap.wait()
    cluster.start(conf={"pipeline": ["note"]}, without=["load"])

    execution = cluster.launch("nightly")

    def is_waiting():
        return any(f"free slot on {new.name}" in each for each in execution.waiting_for)

    wait_until(lambda: is_waiting() or not execution.refresh().status.is_running, what="the old worker's turn")
    trap.release()
    cluster.ends(execution)
    assert (cluster.notes(), cluster.numbers()) == (["a"], list(range(100)))
