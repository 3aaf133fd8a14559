"""A database that takes no new connections, is locked or is read-only."""

import pytest
import sqlalchemy as sa

from batch_celery import RepositoryUnavailable, Status, Tasklet, WaitTimeout
from tests.repository.test_silence import side_by_side  # noqa: F401


@pytest.fixture
def play(side_by_side):  # noqa: F811
    return side_by_side


def launch(site):
    return site.batch.job("job", Tasklet("work", lambda ctx: None)).launch()


def test_a_slow_statement_goes_on_while_new_connections_hang_and_heartbeats_arrive(play):
    def scenario(site):
        def work(ctx):
            connection = ctx.connection
            with site.batch.repository.read(), site.batch.repository.read():
                pass  # Leaves the heartbeat a connection in the pool.
            site.proxy.new_links = "stall"
            connection.exec_driver_sql(site.sleep(6))
            site.proxy.new_links = None

        execution = site.batch.job("slow", Tasklet("work", work)).run()

        assert execution.status is Status.COMPLETED, execution.error

    play(scenario)


def test_a_database_that_cannot_be_read_is_named(play):
    def locked(site):
        execution = launch(site)
        with site.db.connect() as holder:
            holder.exec_driver_sql("LOCK TABLES batch_unit WRITE" if site.is_mysql else "BEGIN; LOCK batch_unit")

            (sentence,) = execution.waiting_for

            assert "are locked by" in execution.waiting_for[0]
            holder.exec_driver_sql("SELECT 1")  # Ending the report's own session has spared this one.
        assert "are locked by" in sentence

    def silent(site):
        execution = launch(site)
        site.proxy.new_links = "stall"
        site.proxy.strike("stall")

        with pytest.raises(WaitTimeout, match="did not answer in time") as raised:
            execution.wait(0.1)

        assert isinstance(raised.value, RepositoryUnavailable)

    play(locked, silent)


def test_a_lock_against_writes_is_not_taken_for_a_lack_of_workers(play):
    def scenario(site):
        execution = launch(site)
        assert "no worker is running" in execution.waiting_for[0]
        with site.db.connect() as holder:
            lock = "LOCK TABLES batch_node READ" if site.is_mysql else "BEGIN; LOCK batch_node IN SHARE MODE"
            holder.exec_driver_sql(lock)

            (sentence,) = execution.waiting_for

        assert "are locked by" in sentence

    play(scenario)


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_a_read_only_repository_is_not_taken_for_a_lack_of_workers(batch, db):
    execution = batch.job("job", Tasklet("work", lambda ctx: None)).launch()
    switch = f"ALTER DATABASE {db.url.database} SET default_transaction_read_only"
    switch = "SET GLOBAL read_only" if db.dialect.name == "mysql" else switch
    with db.connect().execution_options(isolation_level="AUTOCOMMIT") as admin:
        admin.execute(sa.text(f"{switch} = on"))
        try:
            (sentence,) = execution.waiting_for
        finally:
            admin.execute(sa.text(f"{switch} = off"))

    assert "is read-only, so workers" in sentence


def test_a_step_without_sql_loses_nothing_with_a_connection_that_died_in_the_pool(play):
    def scenario(site):
        begin = b"START" if site.is_mysql else b"BEGIN ISOLATION"

        def work(ctx):
            cuts.append(site.proxy.when(begin, "cut"))

        cuts = []
        execution = site.batch.job("job", Tasklet("work", work)).run()

        assert (execution.status, [each.is_set() for each in cuts]) == ("COMPLETED", [True])

    play(scenario)


def test_a_step_that_is_not_transferable_is_lost_with_the_answer_to_its_commit(play):
    def scenario(site):
        def is_commit(link, data):
            return b"COMMIT" in data and b"COMMITTED" not in data

        write = b"INSERT INTO numbers" if site.is_mysql else b"COPY numbers"
        site.proxy.when(is_commit, "cut", after=write, lose="answer")

        execution = site.load(transferable=False)

        assert (execution.error.type, execution.counts.written) == ("OwnerLost", 100)
        assert len(site.sql("SELECT n FROM numbers")) == 100

    play(scenario)
