"""SIGSTOP, takeover while the owner is still frozen, then SIGCONT."""

import pytest

from tests.cluster.intervals import EARLY_REMOVAL
from tests.support.waiting import wait_until


def thaw(cluster, worker, trap):
    """Let a frozen owner go on, and wait until it has tried to and has rejoined."""
    trap.release()
    worker.thaw()
    worker.wait_for_log("commits nothing more")
    cluster.joined(worker)


@pytest.mark.parametrize(
    ("database", "broker", "place"),
    [
        ("postgresql", "redis", "write 30"),
        ("pgbouncer", None, "first commit of 30"),
        ("mysql", "redis", "first commit of 30"),
        ("sqlite", None, "process 30"),
    ],
)
def test_a_frozen_owner_blocks_no_takeover_and_commits_nothing_afterwards(make_cluster, database, broker, place):
    cluster = make_cluster(database, broker, conf=EARLY_REMOVAL, transferable=True)
    cluster.start_many(2)
    trap = cluster.trap(place)
    execution = cluster.launch("load", tally=True)
    frozen = cluster.worker_at(trap)
    old_id = cluster.node_of(frozen).id

    frozen.freeze()

    cluster.completes(execution)
    assert cluster.node_of(frozen) is None
    thaw(cluster, frozen, trap)
    cluster.completes(execution)
    assert cluster.node_of(frozen).id != old_id


def test_a_restart_can_overtake_a_frozen_step_that_may_not_move(make_cluster):
    cluster = make_cluster(conf={"batch_unreachable_after": 1})
    cluster.start_many(2)
    trap = cluster.trap("before b")
    execution = cluster.launch("abc")
    frozen = cluster.worker_at(trap)

    frozen.freeze()

    wait_until(lambda: any(frozen.name in why for why in execution.waiting_for), what="the silence to be reported")
    restart = cluster.ends(cluster.is_lost(execution).restart())
    thaw(cluster, frozen, trap)
    assert cluster.notes() == ["a", "b", "c"]
    assert execution.refresh().status == "FAILED"
    assert [step.name for step in restart.steps] == ["b", "c"]
    assert restart.job_state["b"] == ["a"]


def test_an_owner_frozen_while_it_moves_the_job_on_holds_up_neither_stop_nor_restart(make_cluster):
    cluster = make_cluster(transferable=True)
    cluster.start_many(2)
    trap = cluster.trap("first commit of a")
    execution = cluster.launch("abc")
    frozen = cluster.worker_at(trap)
    frozen.freeze()

    assert execution.stop().status == "STOPPING"

    cluster.ends(cluster.ends(execution, "STOPPED").restart())
    thaw(cluster, frozen, trap)
    assert cluster.notes() == ["a", "b", "c"]


def test_a_node_that_is_heard_again_before_its_removal_keeps_its_work(make_cluster):
    cluster = make_cluster(conf={"batch_unreachable_after": 1, "batch_remove_after": 60})
    cluster.start_many(2)
    trap = cluster.trap("a")
    execution = cluster.launch("note")
    frozen = cluster.worker_at(trap)
    node_id = cluster.node_of(frozen).id

    frozen.freeze()
    wait_until(lambda: cluster.node_of(frozen).silent_for > 2, what="a sweep to see the silence")
    assert cluster.status_of(frozen) == "UNREACHABLE"
    frozen.thaw()
    cluster.joined(frozen)
    trap.release()

    assert cluster.ends(execution).steps["a"].attempt == 1
    assert cluster.node_of(frozen).id == node_id


def test_a_node_that_freezes_again_after_rejoining_is_evicted_again(make_cluster):
    cluster = make_cluster(conf=EARLY_REMOVAL, transferable=True)
    cluster.start_many(2)
    first = cluster.trap("before a")
    execution = cluster.launch("note", tally=True)
    frozen = cluster.worker_at(first)
    frozen.freeze()
    cluster.ends(execution)
    # Its step, disowned but still running, takes a lock under the node's old id.
    second = cluster.trap("a")
    frozen.thaw()
    cluster.joined(frozen)
    first.release()
    second.wait()

    frozen.freeze()

    cluster.ends(cluster.launch("note", run="2", tally=True))


def test_a_node_that_may_not_end_a_frozen_owners_connections_says_so_and_still_takes_over(make_cluster):
    cluster = make_cluster(conf=EARLY_REMOVAL, transferable=True)
    frozen, trap = cluster.start(), cluster.trap("write 30")
    execution, role = cluster.launch("load"), cluster.db.url.database
    with cluster.db.begin() as connection:
        connection.exec_driver_sql(f"CREATE ROLE {role} LOGIN IN ROLE pg_monitor, pg_read_all_data, pg_write_all_data")
    trap.wait()
    limited = cluster.start(conf={"batch_database_url": cluster.url.replace("postgres@", f"{role}@")})

    frozen.freeze()

    cluster.completes(execution, timeout=20)
    assert "Could not end the connections" in limited.log()


def test_on_sqlite_a_frozen_writer_blocks_the_takeover_and_says_so(make_cluster):
    cluster = make_cluster("sqlite", transferable=True)
    cluster.start_many(2)
    trap = cluster.trap("write 30")
    execution = cluster.launch("load")
    frozen = cluster.worker_at(trap)

    frozen.freeze()

    wait_until(lambda: any("write lock" in why for why in execution.waiting_for), what="the cause to be reported")
    frozen.kill()
    cluster.completes(execution)


def test_on_sqlite_a_long_write_is_no_death_and_does_not_block_stop(make_cluster):
    cluster = make_cluster("sqlite")
    workers = cluster.start_many(2)
    ids, trap = {node.id for node in cluster.batch.nodes()}, cluster.trap("write 30")
    execution = cluster.launch("load")
    trap.wait()
    since = cluster.node_of(workers[0]).heartbeat_at

    assert execution.stop().status == "STOPPING"
    wait_until(lambda: (cluster.node_of(workers[0]).heartbeat_at - since).seconds > 4, what="the removal time to pass")
    trap.release()

    cluster.ends(execution, "STOPPED")
    assert cluster.numbers() == list(range(40))
    assert {node.id for node in cluster.batch.nodes()} == ids
