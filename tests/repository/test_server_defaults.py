"""Our statements work whatever the server's defaults are, and the same defaults still hold for a step's own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Partitioned, RepositoryUnavailable, Skip, Status, Tasklet, current_step
from tests.conftest import open_batch
from tests.support.waiting import wait_until

STATUS = "SELECT variable_value FROM information_schema.global_status WHERE variable_name = '{}'"


def is_mysql(url):
    return url.startswith("mysql")


def engine_of(url):
    return sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)


def sql(url, *statements):
    with engine_of(url).connect() as connection:
        results = [connection.exec_driver_sql(statement) for statement in statements]
        return results[-1].scalars().all() if results[-1].returns_rows else None


@pytest.fixture
def with_default(request):
    """Gives new sessions a default, and returns the URL to use."""

    def apply(url, postgresql, mysql):
        if is_mysql(url):
            return sa.make_url(url).update_query_dict({"init_command": mysql}).render_as_string(False)
        direct = request.getfixturevalue("postgres_url")
        sql(direct, f"ALTER DATABASE {sa.make_url(url).database} {postgresql}")
        return url

    return apply


def someone_waits(url):
    query = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    return int(sql(url, STATUS.format("INNODB_ROW_LOCK_CURRENT_WAITS") if is_mysql(url) else query)[0])


def hold_lock(url, query, held, seconds):
    """Keep the rows that `query` changes locked until someone has been waiting for them for `seconds`."""
    with engine_of(url).connect() as connection:
        connection.exec_driver_sql("BEGIN" if is_mysql(url) else "BEGIN ISOLATION LEVEL READ COMMITTED")
        connection.exec_driver_sql(query)
        held.set()
        wait_until(lambda: someone_waits(url), what="a statement to wait for the lock")
        time.sleep(seconds)
        connection.exec_driver_sql("COMMIT")


@pytest.mark.parametrize(
    ("postgresql", "mysql", "seconds"),
    [
        ("SET statement_timeout = 500", "SET max_statement_time = 0.5", 0.7),
        ("SET default_transaction_isolation = serializable", "SET tx_isolation = 'SERIALIZABLE'", 0),
    ],
)
def test_our_statements_outlast_a_lock(server_url, with_default, postgresql, mysql, seconds):
    def work(ctx):
        if ctx.partition_name != "last":
            if ctx.partition_name == "writes":
                ctx.connection.exec_driver_sql("SELECT 1")
            held, query = threading.Event(), "UPDATE batch_unit SET progress = 0 WHERE phase = 'running'"
            holders.append(pool.submit(hold_lock, server_url, query, held, seconds))
            assert held.wait(30)

    holders, plan = [], {"alone": {}, "writes": {}, "last": {}}
    with open_batch(with_default(server_url, postgresql, mysql)) as batch, ThreadPoolExecutor() as pool:
        execution = batch.job("job", Partitioned(Tasklet("work", work), lambda ctx, _: plan)).run()

        assert execution.status is Status.COMPLETED, execution.error
        assert [holder.result() for holder in holders] == [None, None]


@pytest.mark.parametrize("server_url", ["postgresql", "pgbouncer"], indirect=True)
def test_a_single_statement_is_repeated_if_its_commit_cannot_be_serialized(server_url, with_default):
    url, ran = with_default(server_url, "SET default_transaction_isolation = serializable", None), []
    with open_batch(url) as batch:
        batch.migrate()
        sql(
            url,
            "CREATE FUNCTION conflict() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE serialization_failure; END'",
            """CREATE CONSTRAINT TRIGGER conflict AFTER UPDATE ON batch_unit INITIALLY DEFERRED FOR EACH ROW
            WHEN (NEW.parent_id IS NOT NULL AND NEW.phase IS NULL
                AND current_setting('transaction_isolation') = 'serializable') EXECUTE FUNCTION conflict()""",
        )
        step = Partitioned(Tasklet("work", lambda ctx: ran.append(ctx.partition_name)), lambda *_: {"a": {}, "b": {}})
        execution = batch.job("job", step).run()

        assert (execution.status, ran) == (Status.COMPLETED, ["a", "b"]), execution.error


@pytest.mark.parametrize("way", ["connection", "read_connection", "after_a_commit"])
def test_a_statement_timeout_still_ends_a_steps_own_query(server_url, with_default, way):
    slow = "SELECT count(*) FROM seq_1_to_100000000000 WHERE seq * 0" if is_mysql(server_url) else "SELECT pg_sleep(99)"

    def write(items, ctx):
        if way == "read_connection":
            with ctx.read_connection() as connection:
                connection.exec_driver_sql(slow)
        ctx.connection.exec_driver_sql(slow if way == "connection" or items == [2] else "SELECT 1")

    with open_batch(with_default(server_url, "SET statement_timeout = 300", "SET max_statement_time = 0.3")) as batch:
        step = Chunk("work", reader=lambda ctx: [1, 2], resume="count", writer=write, size=1)
        error = batch.job("job", step).run().error

    assert "statement timeout" in error.message or "max_statement_time" in error.message


@pytest.mark.parametrize("server_url", ["postgresql", "pgbouncer"], indirect=True)
def test_sessions_that_were_opened_read_only_are_dropped(server_url, postgres_url):
    name = sa.make_url(postgres_url).database
    with open_batch(server_url) as batch, engine_of(postgres_url).connect() as admin:
        job = batch.job("job", Tasklet("work", lambda ctx: None))
        batch.migrate()
        batch.close()
        admin.exec_driver_sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        admin.exec_driver_sql(f"SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE {others}")
        with pytest.raises(RepositoryUnavailable, match="read-only"):
            job.launch()
        admin.exec_driver_sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")

        assert job.run().status is Status.COMPLETED


def test_a_step_waits_for_its_own_database_to_be_writable_again(sqlite_batch, mysql_url):
    url = sa.make_url(mysql_url).set(username=(name := sa.make_url(mysql_url).database))
    sql(mysql_url, f"GRANT ALL ON {name}.* TO {name}@'127.0.0.1' IDENTIFIED BY ''", "CREATE TABLE numbers (n INTEGER)")
    connects = STATUS.format("CONNECTIONS")

    def promote():
        try:
            first = int(sql(mysql_url, connects)[0])
            wait_until(
                lambda: int(admin.exec_driver_sql(connects).scalar()) > first + 8, what="more tries than takeovers"
            )
        finally:
            admin.exec_driver_sql("SET GLOBAL read_only = 0")

    def write(items, ctx):
        if items == [1] and ctx.attempt == 1:
            admin.exec_driver_sql("SET GLOBAL read_only = 1")
            pool.submit(promote)
        ctx.connection.exec_driver_sql(f"INSERT INTO numbers VALUES ({items[0]})")

    options = {"resume": "count", "size": 1, "transferable": True, "database": url.render_as_string(False)}
    with engine_of(mysql_url).connect() as admin, ThreadPoolExecutor() as pool:
        execution = sqlite_batch.job("job", Chunk("load", reader=lambda ctx: range(3), writer=write, **options)).run()

    assert execution.status is Status.COMPLETED, execution.error
    assert sql(mysql_url, "SELECT n FROM numbers ORDER BY n") == [0, 1, 2]


class Rival:
    """A transaction that deadlocks with a step which changes row 0 and then row 1, and that wins."""

    def __init__(self, url, pool):
        self.url, self.pool, self.holding = url, pool, threading.Event()
        sql(url, "CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER)")
        sql(url, "INSERT INTO t VALUES " + ", ".join(f"({n}, 0)" for n in range(50)))

    def add_one(self, row):
        current_step().connection.exec_driver_sql(f"UPDATE t SET n = n + 1 WHERE id = {row}")
        if not self.holding.is_set():
            self.pool.submit(self._add_ten)
            self.holding.wait()
            wait_until(lambda: someone_waits(self.url), what="the rival to wait for row 0")
        return row

    def _add_ten(self):
        # MariaDB picks the transaction that has changed less, and PostgreSQL the one that looks first.
        with engine_of(self.url).connect() as connection:
            connection.exec_driver_sql("BEGIN" if is_mysql(self.url) else "BEGIN; SET deadlock_timeout = '1h'")
            connection.exec_driver_sql("UPDATE t SET n = n + 10 WHERE id > 0")
            self.holding.set()
            connection.exec_driver_sql("UPDATE t SET n = n + 10 WHERE id = 0")
            connection.exec_driver_sql("COMMIT")


@pytest.mark.parametrize("server_url", ["postgresql", "mysql"], indirect=True)
@pytest.mark.parametrize("transferable", [True, False])
def test_a_deadlocks_victim_is_not_reported_as_lost(server_url, transferable):
    options = {"resume": "count", "size": 2, "skip": Skip(KeyError, limit=1), "transferable": transferable}
    with open_batch(server_url) as batch, ThreadPoolExecutor() as pool:
        add_one = Rival(server_url, pool).add_one
        step = Chunk("work", reader=lambda ctx: [0, 1], processor=add_one, writer=lambda items, ctx: None, **options)
        execution = batch.job("job", step).run()

        if transferable:
            assert execution.status is Status.COMPLETED, execution.error
            assert execution.steps["work"].attempts[0].outcome == "yielded"
        else:
            assert execution.error.type == "OperationalError" and "deadlock" in execution.error.message.lower()
    assert sql(server_url, "SELECT n FROM t WHERE id < 2") == [10 + transferable] * 2


@pytest.mark.parametrize("server_url", ["postgresql", "mysql"], indirect=True)
@pytest.mark.parametrize("rows", [[0, 1], [0, 1, 1]])
def test_a_step_that_swallows_a_deadlock_commits_nothing(server_url, rows):
    def work(ctx):
        for row in rows:
            with suppress(sa.exc.DBAPIError):
                rival.add_one(row)

    with open_batch(server_url) as batch, ThreadPoolExecutor() as pool:
        rival = Rival(server_url, pool)
        assert batch.job("job", Tasklet("work", work)).run().status is Status.FAILED
    assert sql(server_url, "SELECT n FROM t WHERE id < 2") == [10, 10]
