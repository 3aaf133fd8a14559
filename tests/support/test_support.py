"""The crash tests prove nothing unless these servers and workers die, freeze and come back as they say."""

import sys
from pathlib import Path

import psutil
import pytest
import redis
from celery import Celery
from sqlalchemy import NullPool, create_engine, inspect, text
from sqlalchemy.exc import OperationalError

from tests.support.processes import ROOT, Process
from tests.support.servers import Port
from tests.support.waiting import wait_until

APP = "tests.support.plain_app"


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def send_double(broker_url, number):
    with Celery(broker=broker_url, set_as_current=False) as app, app.connection_for_write() as connection:
        app.send_task("double", [number], connection=connection)


@pytest.mark.parametrize("turn", [1, 2])
def test_each_test_gets_an_empty_database(db, turn):
    assert inspect(db).get_table_names() == []
    with db.begin() as connection:
        connection.execute(text("CREATE TABLE left_behind (id INTEGER)"))


@pytest.mark.parametrize("end", ["stop", "kill"])
@pytest.mark.parametrize("fixture", ["postgres", "mariadb"])
def test_a_database_server_comes_back_with_its_commits(request, fixture, end):
    server = request.getfixturevalue(fixture)
    url = server.create_database()
    engine = create_engine(url, poolclass=NullPool)
    with engine.connect() as connection:
        connection.execute(text("CREATE TABLE notes (note TEXT)"))
        connection.execute(text("INSERT INTO notes VALUES ('kept 💶')"))
        connection.commit()
        getattr(server, end)()
        with pytest.raises(OperationalError):
            connection.execute(text("SELECT 1"))

    server.start()

    with engine.connect() as connection:
        assert connection.scalar(text("SELECT note FROM notes")) == "kept 💶"
        server.drop_database(url)  # not held up by the open transaction
        connection.invalidate()
    with pytest.raises(OperationalError):
        engine.connect()


def test_pgbouncer_shares_one_server_connection_between_clients(pgbouncer, postgres_url):
    engine = create_engine(pgbouncer.url_for(postgres_url), poolclass=NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as first, engine.connect() as second:
        assert first.scalar(text("SELECT pg_backend_pid()")) == second.scalar(text("SELECT pg_backend_pid()"))


@pytest.mark.usefixtures("pgbouncer")  # for its skip
def test_pgbouncer_stops_although_the_shell_ignores_its_signal(postgres, tmp_path):
    script = f"""
from types import SimpleNamespace
from tests.support.servers import PgBouncer
with PgBouncer(SimpleNamespace(url={postgres.url!r}, port={postgres.port})) as pool:
    pool.stop()
"""
    command = ["sh", "-c", 'trap "" INT QUIT; exec "$@"', "sh", sys.executable, "-c", script]
    owner = Process(command, tmp_path / "owner.log", cwd=ROOT)
    try:
        assert owner.wait(30) == 0, owner.log()
    finally:
        owner.kill()


def test_a_fast_test_may_start_no_process(tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"make test-fast.*starts `true`.*mark\.slow"):
        Process(["true"], tmp_path / "true.log")


def test_redis_keeps_its_data_until_it_is_flushed(redis_server, redis_url):
    with redis.Redis.from_url(redis_url) as client:
        client.set("key", "kept")
        redis_server.kill()
        redis_server.start()
        assert client.get("key") == b"kept"
        redis_server.flush()
        assert client.get("key") is None


def test_a_reserved_port_is_not_given_out_again(monkeypatch):
    with Port() as number:
        monkeypatch.setattr(Port, "RANGE", [number] * 200)
        with pytest.raises(OSError, match="no free port"):
            Port()


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_worker_runs_a_task_and_shuts_down_warm(request, workers, broker):
    url = request.getfixturevalue(f"{broker}_url")
    worker = workers.start(APP, env={"CELERY_BROKER_URL": url})

    send_double(url, 21)
    worker.wait_for_log("doubled to 42")
    worker.terminate()

    assert worker.wait() == 0
    assert "Warm shutdown" in worker.log()


def test_freezing_and_killing_reach_one_whole_worker(workers, redis_url):
    worker, other = workers.start_many(2, APP, env={"CELERY_BROKER_URL": redis_url}, concurrency=2)
    processes = [psutil.Process(worker.pid), *worker.children()]
    assert len(processes) >= 3

    worker.freeze()
    assert {process.status() for process in processes} == {psutil.STATUS_STOPPED}
    worker.thaw()
    wait_until(lambda: psutil.STATUS_STOPPED not in {process.status() for process in processes}, what="the thaw")
    worker.kill()

    assert all(ended(process) for process in processes)
    assert other.running


def test_a_worker_that_cannot_start_fails_with_its_log(workers):
    with pytest.raises(AssertionError, match="no_such_app"):
        workers.start("no_such_app")


@pytest.mark.usefixtures("postgres")  # for its skip
def test_a_server_does_not_outlive_an_owner_that_is_killed(tmp_path):
    script = "from tests.support.servers import Postgres; import time; print(Postgres().start().folder); time.sleep(99)"
    owner = Process([sys.executable, "-uc", script], tmp_path / "owner.log", cwd=ROOT)
    wait_until(lambda: owner.log().endswith("\n"), what="the server to start")
    folder = Path(owner.log().strip())
    descendants = psutil.Process(owner.pid).children(recursive=True)
    assert folder.is_dir()

    owner.send_signal(9)

    wait_until(lambda: all(ended(process) for process in descendants), what="the server to end")
    assert not folder.exists()
    owner.kill()
