"""Connections that go silent, or are lost on one side only. Each wait here lasts about three seconds."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch, Chunk, RepositoryUnavailable, Status, Tasklet
from batch_celery.items import TableWriter
from tests.support.cluster import QUICK
from tests.support.proxy import Proxy

LONGER_THAN_EVERY_BOUND = 6


class Site:
    """A database with a table of numbers, and a `Batch` that reaches it through a proxy."""

    def __init__(self, stack, url, repository=None):
        self.is_mysql = url.startswith("mysql")
        self.db = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        self.proxy = stack.enter_context(Proxy(url))
        self.database = self.proxy.url if repository else None
        app = stack.enter_context(Celery("test", broker="batch://", set_as_current=False))
        app.conf.update(QUICK, batch_database_url=repository or self.proxy.url)
        self.batch = stack.enter_context(closing(Batch(app)))

    def sql(self, statement):
        with self.db.connect() as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalars().all() if result.returns_rows else None

    def load(self, **options):
        self.sql("CREATE TABLE numbers (n INTEGER PRIMARY KEY)")
        rows = [{"n": n} for n in range(300)]
        options = {"writer": TableWriter("numbers"), "transferable": True, "database": self.database} | options
        return self.batch.job("load", Chunk("load", reader=lambda ctx: rows, resume="count", size=100, **options)).run()

    def check(self, execution):
        assert execution.status is Status.COMPLETED, execution.error
        assert self.sql("SELECT n FROM numbers ORDER BY n") == list(range(300))
        assert execution.counts.written == 300

    def sleep(self, seconds):
        return f"SELECT {'sleep' if self.is_mysql else 'pg_sleep'}({seconds})"


@pytest.fixture
def side_by_side(postgres, pgbouncer, mariadb, tmp_path):
    """Runs each scenario on each kind of server, all at once, since they mostly wait."""

    def run(*scenarios, own_database=False, servers=(postgres, pgbouncer, mariadb)):
        def play(server, scenario):
            with ExitStack() as stack:
                stack.callback(server.drop_database, url := server.create_database())
                repository = f"sqlite:///{tmp_path / uuid.uuid4().hex}" if own_database else None
                try:
                    scenario(Site(stack, url, repository))
                except BaseException as error:
                    error.add_note(f"In {scenario.__name__} on {type(server).__name__}.")
                    raise

        cases = [(server.start(), scenario) for server in servers for scenario in scenarios]
        with ThreadPoolExecutor(len(cases)) as pool:
            list(pool.map(play, *zip(*cases, strict=True)))

    return run


def breaking(sends, fault, lose, skip=1):
    def scenario(site):
        write = b"INSERT INTO numbers" if site.is_mysql else b"COPY numbers"
        sprung = site.proxy.when(sends or write, fault, after=write, lose=lose, skip=skip)

        site.check(site.load())
        assert sprung.is_set()

    scenario.__name__ = f"{fault} of the {lose} to {sends or 'the write'}"
    return scenario


@pytest.mark.parametrize("own_database", [False, True])
def test_every_row_is_written_once_when_a_commit_goes_unanswered(side_by_side, own_database):
    faults = [("stall", "answer"), ("drop", "request"), ("half_close", "request")]

    side_by_side(*(breaking(b"COMMIT", *fault) for fault in faults), own_database=own_database)


def test_a_step_goes_on_when_its_connection_falls_silent_in_a_write(side_by_side):
    def rows(link, data):
        return b"149\n150" in data or b"(149),(150)" in data.replace(b" ", b"")

    side_by_side(breaking(None, "stall", "answer"), breaking(rows, "stall", "request", skip=0))


def test_a_slow_statement_is_not_taken_for_a_silent_connection(side_by_side):
    def after(first):
        def scenario(site):
            def work(ctx):
                ctx.connection.exec_driver_sql(first[site.is_mysql])
                ctx.connection.exec_driver_sql(site.sleep(LONGER_THAN_EVERY_BOUND))

            execution = site.batch.job("slow", Tasklet("work", work)).run()

            assert execution.status is Status.COMPLETED, execution.error

        return scenario

    side_by_side(after(["SELECT 1"] * 2), after(["SET application_name = mine", "DO RELEASE_ALL_LOCKS()"]))


def test_a_slow_statement_goes_on_while_the_server_has_no_connection_to_spare(sqlite_url, postgres_url):
    role = f"role_{uuid.uuid4().hex}"
    with sa.create_engine(postgres_url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT 1; GRANT ALL ON SCHEMA public TO {role}")

    with ExitStack() as stack:
        site = Site(stack, postgres_url.replace("postgres@", f"{role}@"), sqlite_url)
        work = lambda ctx: ctx.connection.exec_driver_sql(site.sleep(LONGER_THAN_EVERY_BOUND)).close()  # noqa: E731
        execution = site.batch.job("slow", Tasklet("work", work, database=site.database)).run()

        assert execution.status is Status.COMPLETED, execution.error


def test_calls_end_when_the_database_says_nothing(side_by_side):
    def at_connect(site):
        site.proxy.new_links = "stall"
        with pytest.raises(RepositoryUnavailable):
            site.batch.nodes()

    def later(site):
        site.batch.nodes()
        site.proxy.new_links = "stall"
        site.proxy.strike("stall")
        with pytest.raises(RepositoryUnavailable):
            site.batch.nodes()

    side_by_side(at_connect, later)


def test_wait_keeps_its_time_out_while_the_server_works_on_its_query(side_by_side):
    def scenario(site):
        execution = site.batch.job("job", Tasklet("work", lambda ctx: None)).launch()
        with site.db.connect() as holder:
            lock = "LOCK TABLES batch_execution WRITE" if site.is_mysql else "BEGIN; LOCK batch_execution"
            holder.exec_driver_sql(lock)

            with pytest.raises(RepositoryUnavailable, match=r"tables in .* are locked|did not answer in time"):
                execution.wait(0.1)

    side_by_side(scenario)


def test_a_step_that_has_changed_its_session_never_goes_on_in_a_new_one(side_by_side):
    def scenario(site):
        sessions = []

        def write(items, ctx):
            if not items[0]["n"]:
                ctx.connection.exec_driver_sql("CREATE TEMPORARY TABLE numbers (n INTEGER)")
                site.proxy.when(b"START" if site.is_mysql else b"BEGIN ISOLATION", "cut", after=b"TEMPORARY")
            ctx.connection.execute(sa.text("INSERT INTO numbers VALUES (:n)"), items)
            sessions.append(items[0]["n"])

        execution = site.load(writer=write, transferable=False)

        assert (execution.error.type, sessions, site.sql("SELECT n FROM numbers")) == ("OwnerLost", [0], [])

    side_by_side(scenario)


def test_a_lost_session_is_ended_even_if_its_process_never_connects_again(side_by_side):
    def scenario(site):
        site.sql("CREATE TABLE numbers (n INTEGER PRIMARY KEY)")

        def work(ctx):
            ctx.connection.exec_driver_sql("INSERT INTO numbers VALUES (1)")
            site.proxy.new_links = "cut"
            site.proxy.strike("half_close")
            with pytest.raises(sa.exc.OperationalError):
                ctx.connection.exec_driver_sql("SELECT 1")
            site.proxy.new_links = None
            site.sql("INSERT INTO numbers VALUES (1)")  # Waits for the lost session's lock.

        site.batch.job("job", Tasklet("work", work, database=site.database)).run()

        assert site.sql("SELECT n FROM numbers") == [1]

    side_by_side(scenario, own_database=True)
