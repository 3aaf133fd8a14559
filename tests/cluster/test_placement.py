"""The registry of nodes, and where partitions run."""

from collections import Counter

import pytest

from tests.support.waiting import wait_until


def spread_of(execution, step="fan"):
    return Counter(partition.node_name for partition in execution.steps[step].partitions)


def test_the_partitioner_sees_the_nodes_that_can_run_its_step_and_their_slots(make_cluster):
    cluster = make_cluster("postgresql", "redis")
    small, large = cluster.start(), cluster.start(concurrency=3)
    cluster.start(without=["fan"])
    cluster.start(args=["-Q", "other"])

    step = cluster.ends(cluster.launch("fan")).steps["fan"]

    assert step.state == {"grid_size": 4, "nodes": {small.name: 1, large.name: 3}}
    assert cluster.notes() == ["after", "p0", "p1", "p2", "p3"]


def test_by_default_a_node_pulls_only_what_it_has_slots_for_and_a_new_node_shares_the_rest(make_cluster):
    cluster = make_cluster("mysql")
    first, trap = cluster.start(), cluster.trap("p0")
    execution = cluster.launch("fan", partitions=6)
    trap.wait()
    node = cluster.node_of(first)
    assert (node.status, node.slots, node.load, node.pid) == ("ACTIVE", 1, 1, first.pid)

    second = cluster.start()
    wait_until(lambda: len(cluster.notes()) == 5, what="the new node to run the rest")
    trap.release()

    assert spread_of(cluster.ends(execution)) == {first.name: 1, second.name: 5}


@pytest.mark.parametrize(
    ("database", "broker", "placement", "shares"),
    [
        ("postgresql", "redis", ["round_robin"], [4, 4, 4]),
        ("sqlite", None, ["fixed_nodes", 2], [6, 6]),
    ],
)
def test_a_placement_deals_the_partitions_out(make_cluster, database, broker, placement, shares):
    cluster = make_cluster(database, broker, placement=placement)
    cluster.start_many(3)

    execution = cluster.ends(cluster.launch("fan", partitions=12))

    assert list(spread_of(execution).values()) == shares


def test_least_loaded_goes_by_free_slots(make_cluster):
    cluster = make_cluster(placement=["least_loaded"])
    small, large = cluster.start(), cluster.start(concurrency=3)

    spread = spread_of(cluster.ends(cluster.launch("fan", partitions=16)))

    # The partitioner's own task counts towards the load of whichever node ran it.
    assert spread[small.name] in (3, 4) and spread[large.name] in (12, 13)


@pytest.mark.parametrize(("database", "leaving"), [("postgresql", "kill"), ("mysql", "terminate")])
def test_placements_lapse_when_their_node_goes_even_for_work_that_may_not_move(make_cluster, database, leaving):
    cluster = make_cluster(database, placement=["round_robin"])
    cluster.start_many(2)
    trap, execution = cluster.trap("before p0"), cluster.launch("fan", partitions=6)
    gone = cluster.worker_at(trap)
    wait_until(lambda: {"p1", "p3", "p5"} <= set(cluster.notes()), what="the other node to finish its share")
    # On MySQL the other node's search can hold p0's row for a moment, and this node then takes its later ones first.
    assert cluster.node_of(gone).load == 6 - len(cluster.notes())

    getattr(gone, leaving)()

    wait_until(lambda: len(cluster.notes()) == 5, what="the other node to run what had not started")
    if leaving == "terminate":
        trap.release()
    else:
        # The restart must not wait for the node of the first plan.
        execution = cluster.is_lost(execution).restart()
    cluster.ends(execution)
    assert cluster.notes() == ["after", *(f"p{index}" for index in range(6))]


def test_placements_lapse_when_their_node_stops_listening_to_the_queue(make_cluster):
    cluster = make_cluster("postgresql", "redis", placement=["round_robin"])
    cluster.start_many(2)
    trap, execution = cluster.trap("before p0"), cluster.launch("fan", partitions=6)
    worker = cluster.worker_at(trap)

    cluster.batch.app.control.cancel_consumer("celery", destination=[worker.name])
    wait_until(lambda: not cluster.node_of(worker).takes_default, what="the worker to stop listening")
    trap.release()

    cluster.ends(execution, timeout=20)


def test_a_failed_partition_fails_the_step_and_a_restart_keeps_the_plan_on_a_larger_cluster(make_cluster):
    cluster = make_cluster("postgresql", "redis")
    cluster.start(concurrency=2)
    cluster.trap("write 70", error="no such account")
    execution = cluster.ends(cluster.launch("spread"), "FAILED")

    step = execution.steps["load"]
    assert (step.status, step.exit_code, step.counts.written) == ("FAILED", "FAILED", 70)
    assert (execution.error.partition, execution.error.message) == ("p1", "no such account")
    cluster.start()
    partitioner = cluster.trap("plan")

    step = cluster.completes(execution.restart()).steps["load"]

    assert not partitioner.sprung
    assert [dict(each.values) for each in step.partitions] == [{"first": 0, "stop": 50}, {"first": 50, "stop": 100}]
    assert (step.counts.written, step.exit_code) == (30, "COMPLETED AND ADDED UP")


def test_one_slot_runs_twenty_partitioned_steps_in_a_row(make_cluster):
    cluster = make_cluster("postgresql", "redis")
    cluster.start()

    cluster.ends(cluster.launch("fans", partitions=2))

    assert Counter(cluster.notes()) == {"p0": 20, "p1": 20}


def test_the_users_own_tasks_and_steps_share_a_pool(make_cluster):
    cluster = make_cluster("postgresql", "redis", conf={"batch_mode": "database"})
    busy, trap = cluster.start(), cluster.trap("own")
    cluster.batch.app.send_task("own", [str(cluster.folder), "own"])
    trap.wait()
    wait_until(lambda: cluster.node_of(busy).load == 1, what="the task to count as load")
    idle = cluster.start()

    assert {step.node_name for step in cluster.ends(cluster.launch("abc")).steps} == {idle.name}
