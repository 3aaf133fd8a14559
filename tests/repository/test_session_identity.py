"""We find our own sessions whatever their role or name, and end no one else's."""

import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from batch_celery import Status, Tasklet
from tests.repository.test_server_defaults import engine_of, sql
from tests.repository.test_silence import LONGER_THAN_EVERY_BOUND, side_by_side  # noqa: F401
from tests.support.servers import MariaDB, PgBouncer
from tests.support.waiting import wait_until


def test_sessions_with_a_default_role_or_a_new_name(side_by_side, postgres, pgbouncer):  # noqa: F811
    def give_default_role(site):
        role, name = f"role_{uuid.uuid4().hex}", site.db.url.database
        direct = site.db.url.set(port=postgres.port).render_as_string(hide_password=False)
        sql(direct, f"CREATE ROLE {role}", f"GRANT ALL ON SCHEMA public TO {role}")
        sql(direct, f"ALTER DATABASE {name} SET lock_timeout = '5s'", f"ALTER DATABASE {name} SET role = {role}")

    def completes(site, statement):
        step = Tasklet("work", lambda ctx: ctx.connection.exec_driver_sql(statement).close())
        execution = site.batch.job("job", step).run()
        assert execution.status is Status.COMPLETED, execution.error

    def slow_under_a_role(site):
        give_default_role(site)
        completes(site, site.sleep(LONGER_THAN_EVERY_BOUND))

    def slow_and_renamed(site):
        body = f"SET application_name = 'half done'; PERFORM pg_sleep({LONGER_THAN_EVERY_BOUND});"
        completes(site, f"DO $$ BEGIN {body} END $$")

    def lost_and_renamed(site):
        def work(ctx):
            ctx.connection.exec_driver_sql("SET application_name = 'nightly'")
            ctx.connection.exec_driver_sql("INSERT INTO numbers VALUES (1)")
            if ctx.attempt == 1:
                site.proxy.strike("half_close", lambda link: b"nightly" in link.sent)

        give_default_role(site)
        site.sql("CREATE TABLE numbers (n INTEGER PRIMARY KEY)")
        site.batch.job("job", Tasklet("work", work, transferable=True)).run()
        assert site.sql("SELECT n FROM numbers") == [1]

    side_by_side(slow_under_a_role, slow_and_renamed, lost_and_renamed, servers=(postgres, pgbouncer))


@pytest.mark.slow
def test_a_session_that_has_our_old_id_after_a_restart_is_left_alone(sqlite_batch):
    def work(ctx):
        if ctx.attempt == 1:
            lost = ctx.connection.exec_driver_sql("SELECT CONNECTION_ID()").scalar()
            server.stop()
            server.start()
            while not others or id_of(others[-1]) < lost:
                others.append(stack.enter_context(engine_of(url).connect()))
            assert id_of(others[-1]) == lost
        ctx.connection.exec_driver_sql("SELECT 1")

    def id_of(connection):
        return connection.exec_driver_sql("SELECT CONNECTION_ID()").scalar()

    others = []
    with MariaDB() as server, ExitStack() as stack:
        url = server.create_database()
        for _ in range(10):  # So that our id is above those that the start itself uses up.
            (socket,) = sql(url, "SELECT @@socket")
        url = f"{url}&unix_socket={socket}"
        execution = sqlite_batch.job("job", Tasklet("work", work, transferable=True, database=url)).run()

        assert execution.status is Status.COMPLETED, execution.error
        assert id_of(others[-1])


@pytest.mark.parametrize("ending", ["", "SELECT 1 / 0;"])
def test_a_scripts_commits_leave_nothing_to_the_poolers_other_clients(sqlite_batch, postgres, postgres_url, ending):
    script = f"""CREATE TABLE t (note text); SELECT pg_sleep(0.5);
        BEGIN; INSERT INTO t VALUES ('; COMMIT;'), ($x$it's; END;$x$); -- it's done
        COMMIT;
        CREATE FUNCTION f() RETURNS int LANGUAGE sql BEGIN ATOMIC SELECT 1; END;
        START TRANSACTION; INSERT INTO t VALUES ('undone'); ROLLBACK; {ending}"""

    def work(ctx):
        ctx.connection.exec_driver_sql("SET search_path = acme")
        # It queues for the pool's only connection.
        seen.append(threads.submit(lambda: other.exec_driver_sql("SHOW search_path").scalar()))
        ctx.connection.exec_driver_sql(script)

    seen = []
    sql(postgres_url, "CREATE SCHEMA acme")
    with PgBouncer(postgres, default_pool_size=1) as pool, ThreadPoolExecutor() as threads:
        with engine_of(url := pool.url_for(postgres_url)).connect() as other:
            execution = sqlite_batch.job("job", Tasklet("work", work, transactional=False, database=url)).run()
            assert seen[0].result() == '"$user", public'

        assert "division by zero" in execution.error.message if ending else execution.status is Status.COMPLETED
    assert sql(postgres_url, "SELECT note FROM acme.t") == ["; COMMIT;", "it's; END;"]


def test_a_poolers_read_only_connections_cost_a_step_nothing(sqlite_batch, postgres, postgres_url):
    name = sa.make_url(postgres_url).database
    sql(postgres_url, "CREATE TABLE numbers (n INTEGER)")

    def work(ctx):
        with engine_of(postgres_url).connect() as admin, ExitStack() as stack:
            admin.exec_driver_sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
            clients = [stack.enter_context(engine_of(url).connect()) for _ in range(5)]
            for statement in ("BEGIN", "COMMIT"):
                for client in clients:
                    client.exec_driver_sql(statement)
            admin.exec_driver_sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")
        ctx.connection.exec_driver_sql("INSERT INTO numbers VALUES (1)")

    with PgBouncer(postgres, server_round_robin=0) as pool:  # The newest connection is used first.
        url = pool.url_for(postgres_url)
        execution = sqlite_batch.job("job", Tasklet("work", work, transferable=False, database=url)).run()

    assert execution.status is Status.COMPLETED, execution.error
    assert sql(postgres_url, "SELECT n FROM numbers") == [1]


def test_a_poolers_client_that_inherits_a_lost_workers_name_keeps_its_transaction(make_cluster):
    cluster = make_cluster("pgbouncer", transferable=True)
    lost = cluster.start()
    trap = cluster.trap("write 10")
    execution = cluster.launch("load")
    trap.wait()
    node = cluster.node_of(lost)

    with cluster.db.connect() as client:

        def has_the_workers_name():
            client.invalidate()
            client.rollback()
            return node.id[:24] in client.exec_driver_sql("SHOW application_name").scalar()

        wait_until(has_the_workers_name, what="the client to inherit the worker's name")
        lost.signal_group(signal.SIGSTOP)
        cluster.start()
        cluster.completes(execution)

        assert client.exec_driver_sql("SELECT 1").scalar() == 1
