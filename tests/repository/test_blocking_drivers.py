"""psycopg2 and mysqlclient, which wait in C. With TEST_DRIVERS=psycopg2,mysqlclient, every other test uses them too."""

import gc
import io
import json
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
import sqlalchemy as sa
from celery.exceptions import SoftTimeLimitExceeded

from batch_celery import Chunk, Tasklet
from batch_celery.db.listening import ListeningSession
from batch_celery.items import TableWriter
from tests.conftest import open_batch
from tests.repository.test_silence import Site, breaking
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

only = lambda kind: pytest.mark.parametrize("url", [kind], indirect=True)  # noqa: E731


def with_blocking_driver(url):
    is_mysql = url.startswith("mysql")
    pytest.importorskip("MySQLdb" if is_mysql else "psycopg2")
    return f"{'mysql+mysqldb' if is_mysql else 'postgresql+psycopg2'}://{url.partition('://')[2].partition('?')[0]}"


@pytest.fixture(params=["postgres", "mysql"])
def url(request):
    return with_blocking_driver(request.getfixturevalue(f"{request.param}_url"))


@pytest.fixture
def site(url):
    with ExitStack() as stack:
        yield Site(stack, url)


def completes(site, work, **options):
    execution = site.batch.job("job", Tasklet("work", work, **options)).run()
    assert execution.status == "COMPLETED", execution.error.traceback


def test_every_row_is_written_once_when_a_commit_goes_unanswered(postgres_url, mysql_url):
    def play(url):
        with ExitStack() as stack:
            breaking(b"COMMIT", "stall", "answer")(Site(stack, url))

    with ThreadPoolExecutor() as pool:
        list(pool.map(play, [with_blocking_driver(url) for url in (postgres_url, mysql_url)]))


def test_a_soft_time_limit_interrupts_a_statement_and_ends_its_session(site):
    running = "SELECT 1 FROM information_schema.processlist WHERE info = '{}'"
    running = (running if site.is_mysql else "SELECT 1 FROM pg_stat_activity WHERE query = '{}'").format(
        site.sleep(600)
    )

    def time_is_up(*_):
        raise SoftTimeLimitExceeded

    def interrupt():
        wait_until(lambda: site.sql(running))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def work(ctx):
        threading.Thread(target=interrupt).start()
        try:
            ctx.connection.exec_driver_sql(site.sleep(600))
        except SoftTimeLimitExceeded:
            caught.append(True)
            raise

    caught, usual = [], signal.signal(signal.SIGUSR1, time_is_up)
    try:
        execution = site.batch.job("slow", Tasklet("work", work)).run()
    finally:
        signal.signal(signal.SIGUSR1, usual)

    assert (execution.status, caught) == ("FAILED", [True])
    wait_until(lambda: not site.sql(running))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_sessions_alone(url):
    query = "SELECT CONNECTION_ID()" if url.startswith("mysql") else "SELECT pg_backend_pid()"

    def session():
        with batch.repository.main.connect() as connection:
            return connection.exec_driver_sql(query).scalar()

    with open_batch(url) as batch:
        ours = session()
        if not (child := os.fork()):
            try:
                gc.collect()
                os._exit(session() == ours)
            finally:
                os._exit(2)

        assert (os.waitpid(child, 0)[1], session()) == (0, ours)


_UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent, celery, batch_celery

def take_lock():
    with database.transaction() as connection:
        connection.exec_driver_sql("UPDATE numbers SET n = n + 1")
        gevent.sleep(0.2)

for url in sys.argv[1:]:
    app = celery.Celery(broker="batch://")
    app.conf.batch_database_url = url
    database = batch_celery.Batch(app).repository.main
    with database.connect() as connection:
        connection.exec_driver_sql("CREATE TABLE numbers AS SELECT 0 AS n")
        gevent.joinall([gevent.spawn(take_lock) for _ in range(2)], raise_error=True)
        print(connection.exec_driver_sql("SELECT n FROM numbers").scalar())
"""


def test_a_greenlet_that_waits_for_a_lock_lets_its_holder_run(postgres_url, mysql_url):
    pytest.importorskip("gevent")
    command = [sys.executable, "-c", _UNDER_GEVENT, *map(with_blocking_driver, (postgres_url, mysql_url))]

    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)

    assert result.stdout.split() == ["2", "2"], result.stderr


def test_a_streamed_read_goes_on_while_its_connection_writes(site):
    site.sql("CREATE TABLE numbers (n INTEGER)")
    site.sql("INSERT INTO numbers VALUES " + ", ".join(f"({n})" for n in range(30)))

    def work(ctx):
        for (n,) in ctx.connection.execute(sa.text("SELECT n FROM numbers").execution_options(yield_per=7)):
            ctx.connection.execute(sa.text("INSERT INTO numbers VALUES (:n)"), {"n": n + 30})

    completes(site, work)

    assert site.sql("SELECT n FROM numbers ORDER BY n") == list(range(60))


def test_a_commit_through_the_drivers_cursor_is_noticed(site):
    def work(ctx):
        ctx.connection.connection.cursor().execute("COMMIT")

    assert site.batch.job("job", Tasklet("work", work)).run().error.type == "TransactionEnded"


@only("mysql")
def test_executemany_copes_with_a_wide_insert_that_cannot_be_batched(site):
    names = [f"c{number}" for number in range(60)]
    site.sql(f"CREATE TABLE wide ({', '.join(f'{name} INTEGER' for name in names)}, note TEXT)")
    statement = f"INSERT INTO wide VALUES ({', '.join(f'%({name})s' for name in names)}, lower('A%%'))"

    completes(site, lambda ctx: ctx.connection.exec_driver_sql(statement, [dict.fromkeys(names, 1)] * 2).close())

    assert site.sql("SELECT note FROM wide") == ["a%", "a%"]


@only("mysql")
def test_localhost_with_a_port_does_not_mean_the_default_socket(url, tmp_path):
    # The library reads MYSQL_UNIX_PORT only once, so an option file keeps it away from a developer's own server.
    (options := tmp_path / "my.cnf").write_text(f"[client]\nsocket={tmp_path / 'no-socket'}\n")
    named = sa.make_url(url).set(host="localhost", query={"read_default_file": str(options)})

    with open_batch(str(named)) as batch, batch.repository.main.connect() as connection:
        assert connection.exec_driver_sql("SELECT @@port").scalar() == named.port


@only("postgres")
def test_copy_stores_what_insert_does(site):
    row = {
        "texts": ['a"b', "c\\d,{}", None, "NULL", "it's"],
        "grid": [["a", None], ["", " "]],
        "data": b"\x00\\\xff",
        "document": {"a": ["\\", "'\n"]},
        "duration": timedelta(days=-1, microseconds=5),
    }
    columns = "texts text[], grid text[][], data bytea, document jsonb, duration interval"
    statements = []
    sa.event.listen(site.batch.repository.main.engine, "before_cursor_execute", lambda *it: statements.append(it[2]))

    for name, copy in (("copied", True), ("inserted", False)):
        site.sql(f"CREATE TABLE {name} ({columns})")
        rows, writer = lambda ctx: [row, dict.fromkeys(row)], TableWriter(name, copy=copy)
        execution = site.batch.job(name, Chunk("load", reader=rows, resume="count", writer=writer)).run()
        assert execution.status == "COMPLETED", execution.error.traceback

    assert any(statement.startswith("COPY copied") for statement in statements)
    assert site.sql("SELECT t::text FROM copied t") == site.sql("SELECT t::text FROM inserted t")


@only("postgres")
def test_the_cursors_of_psycopg2_work_as_usual(site):
    from psycopg2.extras import RealDictCursor

    def work(ctx):
        raw, file = ctx.connection.connection.dbapi_connection, io.StringIO()
        for options in ({}, {"name": "plain"}, {"name": "held", "withhold": True, "scrollable": False}):
            with raw.cursor(cursor_factory=RealDictCursor, **options) as cursor:
                cursor.execute("SELECT generate_series(1, %s) AS n", [2])
                assert json.dumps(list(cursor)) == '[{"n": 1}, {"n": 2}]'
        raw.cursor().copy_expert("COPY (SELECT 'é') TO STDOUT", file)
        assert file.getvalue() == "é\n"

    completes(site, work)


@only("postgres")
def test_a_session_that_psycopg2_itself_has_changed_reaches_no_other_step(site):
    def change(ctx):
        ctx.connection.connection.dbapi_connection.deferrable = True
        look(ctx)

    def look(ctx):
        seen.append(ctx.connection.exec_driver_sql("SHOW default_transaction_deferrable").scalar())

    seen = []

    for work in (change, look):
        assert site.batch.job(work.__name__, Tasklet("work", work)).run().status == "COMPLETED"
    assert seen == ["on", "off"]


@only("postgres")
def test_psycopg2_hears_notifications_and_finds_that_its_session_has_ended(site):
    with closing(ListeningSession(site.batch.repository.main, "news")) as session:
        assert session.open()
        first = session.pid
        site.sql("NOTIFY news")
        assert select.select([session], [], [], 30)[0]
        session.drain()
        assert not select.select([session], [], [], 0)[0]

        site.sql(f"SELECT pg_terminate_backend({first})")

        wait_until(lambda: session.renew() or session.pid not in (first, None))
