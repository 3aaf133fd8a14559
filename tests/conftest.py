"""Fixtures for every test. A server starts when a test first asks for it, once for each pytest process."""

import contextlib
import gc
import os
import shutil
import uuid

import pytest
import sqlalchemy
from celery import Celery

from tests.support import selection
from tests.support.servers import MariaDB, NotInstalled, PgBouncer, Postgres, RabbitMQ, Redis
from tests.support.workers import Workers

DATABASE_FIXTURES = {"sqlite": "sqlite_url", "postgresql": "postgres_url", "mysql": "mysql_url"}
WORKERS = pytest.StashKey[Workers]()


def clear_settings():
    for name in list(os.environ):
        if name.startswith(("BATCH_", "CELERY_")) and name != "BATCH_CASES":
            del os.environ[name]


def pytest_configure():
    # Imports and wider fixtures come before any test, and must not find a developer's real database either.
    clear_settings()
    # MySQL's C library takes "localhost" for its default socket, which leads to the developer's own server.
    os.environ["MYSQL_UNIX_PORT"] = os.devnull


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in filter(selection.is_slow, items):
        item.add_marker(pytest.mark.slow)
    for item in filter(selection.is_whole_app, items):
        item.add_marker(pytest.mark.whole_app)


def pytest_collection_finish():
    # Otherwise every full collection of garbage walks through all of the libraries and tests.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with selection.keeping_fast(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with selection.keeping_fast(item):
        return (yield)


@pytest.fixture(autouse=True)
def clean_environment():
    """Settings in the environment override the app's, and Celery's command line leaves some there."""
    clear_settings()


def installed(server_class, *arguments):
    try:
        return server_class(*arguments)
    except NotInstalled as error:
        reason = str(error)
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def postgres():
    with installed(Postgres) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with installed(MariaDB) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with installed(Redis) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq():
    with installed(RabbitMQ) as server:
        yield server


@pytest.fixture
def pgbouncer(postgres):
    """A transaction-mode pool. `pgbouncer.url_for(postgres_url)` reaches the test's database through it."""
    with installed(PgBouncer, postgres.start()) as server:
        yield server


def with_tables(url):
    with open_batch(url) as batch:
        batch.migrate()
    return url


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    with_tables(f"sqlite:///{folder / 'test.sqlite3'}")
    return folder


@pytest.fixture(scope="session")
def postgres_template(postgres):
    return with_tables(postgres.start().create_database())


@pytest.fixture(scope="session")
def mysql_template(mariadb):
    return with_tables(mariadb.start().create_database())


@pytest.fixture
def first_use():
    """Ask for this to have `batch`, `sqlite_batch` and a cluster start with no tables."""


def wants_tables(request, kind):
    """Whether the database is that of `batch` or `sqlite_batch`. Copying their tables is quicker than migrating."""
    names = request.fixturenames
    is_for_batch = "batch" in names and selection.parameters_of(request.node).get("database_url") == kind
    return "first_use" not in names and (is_for_batch or (kind == "sqlite" and "sqlite_batch" in names))


# The URL fixtures call start(), so a test that leaves a server down does not fail the tests after it.


@pytest.fixture
def sqlite_url(request, tmp_path):
    if wants_tables(request, "sqlite"):
        shutil.copytree(request.getfixturevalue("sqlite_template"), tmp_path, dirs_exist_ok=True)
    return f"sqlite:///{tmp_path / 'test.sqlite3'}"


@pytest.fixture
def postgres_url(request, postgres):
    template = request.getfixturevalue("postgres_template") if wants_tables(request, "postgresql") else None
    url = postgres.start().create_database(template)
    yield url
    postgres.start().drop_database(url)


@pytest.fixture
def mysql_url(request, mariadb):
    template = request.getfixturevalue("mysql_template") if wants_tables(request, "mysql") else None
    url = mariadb.start().create_database(template)
    yield url
    mariadb.start().drop_database(url)


@pytest.fixture
def redis_url(redis_server):
    return redis_server.start().create_database()


@pytest.fixture
def rabbitmq_url(rabbitmq):
    return rabbitmq.start().create_vhost()


@pytest.fixture(params=list(DATABASE_FIXTURES))
def database_url(request):
    """An empty database of each kind. Narrow it with `parametrize("database_url", ["sqlite"], indirect=True)`."""
    return request.getfixturevalue(DATABASE_FIXTURES[request.param])


@pytest.fixture
def db(database_url):
    """A plain engine, for setting up and checking tables."""
    engine = sqlalchemy.create_engine(database_url, pool_pre_ping=True)
    yield engine
    engine.dispose()


@contextlib.contextmanager
def open_batch(url):
    from batch_celery import Batch

    with Celery("test", broker="batch://", set_as_current=False) as app:
        app.conf.batch_database_url = url
        with contextlib.closing(Batch(app)) as batch:
            yield batch


@pytest.fixture
def batch(database_url):
    with open_batch(database_url) as batch:
        yield batch


@pytest.fixture
def unqueued(monkeypatch):
    """For a test that watches statements through SQLAlchemy's events, which the queued ones do not pass."""
    monkeypatch.setattr("batch_celery.db.queued.queue_of", lambda connection: None)


@pytest.fixture
def sqlite_batch(sqlite_url):
    with open_batch(sqlite_url) as batch:
        yield batch


@pytest.fixture
def workers(request, tmp_path):
    """Starts real workers, which run in `tmp_path` unless given a `cwd`."""
    with Workers(tmp_path, forked=True) as workers:
        request.node.stash[WORKERS] = workers
        yield workers


@pytest.fixture
def make_cluster(request, workers):
    """Makes a `Cluster` from the kinds of its servers. `data` is the kind of a second database, for `database=`."""
    from tests.support.cluster import QUICK, Cluster

    # Copies share their repository's id, so only the first cluster gets one.
    may_copy = "first_use" not in request.fixturenames

    def new_database(kind, copy=False):
        if kind == "sqlite":
            return f"sqlite:///{workers.folder / uuid.uuid4().hex[:8]}.sqlite3"
        server = request.getfixturevalue("mariadb" if kind == "mysql" else "postgres")
        template = (
            request.getfixturevalue("mysql_template" if kind == "mysql" else "postgres_template") if copy else None
        )
        url = server.start().create_database(template)
        cleanup.callback(lambda: server.start().drop_database(url))
        return request.getfixturevalue("pgbouncer").url_for(url) if kind == "pgbouncer" else url

    def make(repository="postgresql", broker=None, *, data=None, conf=None, quick=True, **options):
        nonlocal may_copy
        url, may_copy = new_database(repository, may_copy), False
        broker_url = request.getfixturevalue(f"{broker}_url") if broker else "batch://"
        options |= {"database": new_database(data)} if data else {}
        conf = (QUICK if quick else {}) | (conf or {})
        cluster = Cluster(workers, url, broker_url, conf=conf, **options)
        cleanup.callback(cluster.close)
        return cluster

    with contextlib.ExitStack() as cleanup:
        yield make


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and WORKERS in item.stash:
        for worker in item.stash[WORKERS].started:
            report.sections.append((f"Log of {worker.name} ({worker.log_path})", worker.log()[-20_000:]))
    return report
