"""A job that is not moving says why."""

import pytest
import sqlalchemy as sa

from batch_celery import NodeStatus
from tests.support.cluster_jobs import tally
from tests.support.waiting import wait_until

SESSION = {"postgresql": "SELECT pg_backend_pid()", "mysql": "SELECT CONNECTION_ID()"}


def says(execution, *words):
    def found():
        sentences = execution.waiting_for
        return next((each for each in sentences if all(word in each for word in words)), None)

    return wait_until(found, what=f"waiting_for to say {words}")


@pytest.mark.parametrize(("database", "broker"), [("sqlite", None), ("mysql", "redis")])
def test_a_slow_step_and_the_job_that_waits_for_its_slot(make_cluster, database, broker):
    cluster = make_cluster(database, broker)
    worker, trap = cluster.start(), cluster.trap("process 30")
    slow = cluster.launch("load")
    trap.wait()

    queued = cluster.launch("note", run="2")

    says(queued, "free slot")
    assert queued.waiting_for == [f"Step 'a' is waiting for a free slot on {worker.name}."]
    says(slow, f"Step 'load' is running on {worker.name}, and has not committed for")
    trap.release()
    assert cluster.completes(slow).waiting_for == cluster.ends(queued).waiting_for == []


def test_a_long_step_that_keeps_committing_and_the_partitions_behind_it_wait_for_nothing(make_cluster):
    cluster = make_cluster(conf={"batch_remove_after": 3})
    worker = cluster.start()
    execution = cluster.launch("spread", rows=100_000, partitions=2, pause=0.005)
    wait_until(cluster.numbers, what="the first commit")
    since = cluster.node_of(worker).heartbeat_at

    while (cluster.node_of(worker).heartbeat_at - since).seconds < 4:
        assert execution.waiting_for == []


@pytest.mark.parametrize("database", ["postgresql", "pgbouncer", "mysql"])
def test_the_holder_of_a_lock_is_named(make_cluster, database):
    cluster = make_cluster(database)
    cluster.start(concurrency=2)
    trap = cluster.trap("before a")
    neighbour = cluster.launch("note", run="2")
    trap.wait()
    with cluster.db.begin() as holder:
        holder.execute(tally.update().values(total=0))
        session = holder.scalar(sa.text(SESSION[holder.dialect.name]))

        execution = cluster.launch("load", tally=True)

        says(execution, "Step 'load'", f"a database lock that is held by session {session} (user ")
        assert not any("lock" in each for each in neighbour.waiting_for)
    cluster.completes(execution)


def test_a_table_lock_on_mariadb_is_told_without_its_holder(make_cluster):
    cluster = make_cluster("mysql")
    cluster.start()
    with cluster.db.connect() as holder:
        holder.exec_driver_sql("LOCK TABLES numbers WRITE")

        execution = cluster.launch("load")

        says(execution, "Step 'load'", "is waiting for a database lock.")
    cluster.completes(execution)


def test_a_ready_step_waits_for_the_write_lock_of_sqlite(make_cluster):
    cluster = make_cluster("sqlite")
    worker = cluster.start()
    worker.freeze()
    with cluster.db.connect() as holder:
        execution = cluster.launch("load")
        holder.execute(tally.update().values(total=0))
        worker.thaw()

        says(execution, "Step 'load' is waiting for SQLite's write lock")
        assert cluster.status_of(worker) is NodeStatus.ACTIVE
    cluster.completes(execution)


def test_a_ready_step_whose_row_is_locked(make_cluster):
    cluster = make_cluster(conf={"batch_unreachable_after": 2})
    execution = cluster.launch("load")
    with cluster.db.begin() as holder:
        holder.exec_driver_sql("SELECT 1 FROM batch_unit FOR UPDATE")
        cluster.start()

        says(execution, "Step 'load' has been ready for", "no worker has started it")
    cluster.completes(execution)


def test_a_worker_whose_search_for_work_keeps_failing_is_stalled(make_cluster):
    cluster = make_cluster()
    worker = cluster.start()
    with cluster.db.begin() as connection:
        connection.exec_driver_sql(
            """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused'; END $$;
            CREATE TRIGGER refuse BEFORE UPDATE ON batch_unit EXECUTE FUNCTION refuse()"""
        )
    wait_until(lambda: cluster.status_of(worker) is NodeStatus.STALLED, what="the worker to say so")

    execution = cluster.launch("load")

    assert execution.waiting_for == [
        "Step 'load' is waiting, because the workers that could run it cannot take work from the database."
    ]
    with cluster.db.begin() as connection:
        connection.exec_driver_sql("DROP TRIGGER refuse ON batch_unit")
    cluster.completes(execution)
    cluster.joined(worker)


@pytest.mark.parametrize("broker", ["redis", None])
def test_a_step_that_has_yet_to_commit_counts_from_its_start(make_cluster, broker):
    cluster = make_cluster("postgresql", broker, conf={"batch_rescue_after": 600})
    cluster.start()
    cluster.trap("before a")

    says(cluster.launch("note"), "Step 'a'", "has not committed for")


@pytest.mark.parametrize(("database", "data"), [("sqlite", "postgresql"), ("postgresql", "mysql")])
def test_the_holder_of_a_lock_in_the_steps_own_database_is_named(make_cluster, database, data):
    cluster = make_cluster(database, data=data)
    cluster.start()
    with cluster.db.begin() as holder:
        holder.execute(tally.update().values(total=0))
        session = holder.scalar(sa.text(SESSION[holder.dialect.name]))

        execution = cluster.launch("spread", tally=True)

        says(execution, "Step 'load'", f"a database lock that is held by session {session} (user ")
    cluster.completes(execution)


def test_a_lost_step_gives_the_reason_until_it_has_run_for_a_while(make_cluster):
    cluster = make_cluster("sqlite", transferable=True)
    cluster.start()
    kill, second = cluster.kill_at("before a"), cluster.trap("a")
    execution = cluster.launch("note")
    kill()
    second.wait()

    (attempt,) = execution.steps["a"].attempts
    says(execution, "lost its owner once", attempt.reason)
    says(execution, "has not committed for")
    assert not any("lost" in each for each in execution.waiting_for)


def test_a_lost_partition_is_no_news_while_others_commit(make_cluster):
    cluster = make_cluster(transferable=True, conf={"batch_remove_after": 30})
    cluster.start(concurrency=2)
    kill, second, other = cluster.kill_at("process 0"), cluster.trap("write 0"), cluster.trap("process 50")
    execution = cluster.launch("spread", partitions=2)
    other.wait()
    kill()
    second.wait()
    says(execution, "lost its owner once")

    other.release()

    wait_until(lambda: 99 in cluster.numbers(), what="the other partition to commit")
    assert execution.waiting_for == []


def test_a_heartbeat_that_the_database_held_up_does_not_blame_the_broker(make_cluster):
    cluster = make_cluster("postgresql", "redis")
    cluster.start()

    def is_held_up():
        query = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'
            AND query LIKE 'UPDATE batch_node%' AND query_start < now() - interval '4 s'"""
        with cluster.db.connect() as connection:
            return connection.scalar(sa.text(query))

    with cluster.db.begin() as holder:
        holder.exec_driver_sql(
            """CREATE TABLE beats (status text);
            CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS
                $$ BEGIN INSERT INTO beats VALUES (NEW.status); RETURN NEW; END $$;
            CREATE TRIGGER keep BEFORE UPDATE ON batch_node FOR EACH ROW EXECUTE FUNCTION keep()"""
        )
        wait_until(is_held_up, what="a heartbeat to have waited for four seconds")

    def beats():
        with cluster.db.connect() as connection:
            return connection.scalars(sa.text("SELECT status FROM beats")).all()

    wait_until(lambda: len(beats()) >= 4, what="more heartbeats")
    assert "DISCONNECTED" not in beats()
