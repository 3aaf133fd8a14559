"""A user's tests of bank.py. test_plugin.py runs them, and watches the servers that the app names."""

import os

import bank
import pytest
import sqlalchemy as sa

from batch_celery import BatchError, Chunk, ConfigurationError, DefinitionError
from batch_celery.items import CsvWriter, SqlReader
from batch_celery.testing import Sandbox

pytest_plugins = ["batch_celery.testing"]

ALL = list(range(50))


def servers():
    """Where the app would connect. Asking fills its caches, as an app's own start-up may."""
    app = bank.app
    pools = [app.pool, app.producer_pool.connections, app.control.mailbox.producer_pool.connections]
    return [bank.batch.repository, app.backend, *(pool.connection.as_uri() for pool in pools)]


BEFORE, ENVIRONMENT = servers(), dict(os.environ)


@pytest.fixture
def batch_app():
    return "bank"


@pytest.fixture
def sandbox(batch_sandbox):
    with_table(batch_sandbox.db)
    return batch_sandbox


def with_table(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE numbers (n INTEGER)")
    return engine


def numbers(engine):
    with engine.connect() as connection:
        return sorted(connection.scalars(sa.text("SELECT n FROM numbers")))


@pytest.mark.parametrize("turn", [1, 2])
def test_each_test_has_a_new_repository(sandbox, turn):
    execution = sandbox.run_step(bank.copy)

    assert (execution.id, execution.status) == (1, "COMPLETED")


def test_nothing_that_the_app_had_cached_is_used(sandbox):
    assert not any(now == before for now, before in zip(servers(), BEFORE, strict=True))
    assert bank.ADDRESS not in bank.app.conf.batch_database_url + bank.app.conf["broker_url"]
    assert bank.app.control.ping(timeout=0.01) == []
    assert bank.send_receipt.AsyncResult("unknown").state == "PENDING"
    assert sandbox.batch.execution(bank.nightly.s().delay().get()).job_name == "nightly"


def test_a_module_that_loads_the_real_variables_in_the_middle_of_a_test_changes_nothing(sandbox):
    bank.load_dotenv()

    assert bank.ADDRESS not in str([sandbox.batch.repository.main.url, bank.app.backend.as_uri(), *servers()[2:]])
    assert sandbox.run_step(bank.copy).status == "COMPLETED"
    assert numbers(sandbox.db) == ALL


def test_an_ordinary_task_is_refused_by_default(sandbox):
    with pytest.raises(BatchError, match="batch://"):
        bank.send_receipt.delay()


@pytest.mark.parametrize("batch_broker_url", ["memory://"])
def test_a_step_can_send_a_task_to_a_broker_in_memory(sandbox):
    execution = sandbox.run_step(bank.notify)

    with bank.app.connection_for_read() as connection, connection.SimpleQueue("celery") as queue:
        assert queue.get_nowait().headers["id"] == execution.job_state["task"]


def test_another_database_is_refused_until_it_has_a_stand_in(sandbox):
    error = bank.nightly.run().error
    assert "stand_in" in error.message and "'export'" in error.message and "secret" not in error.message

    for real in (bank.REPOSITORY, bank.WAREHOUSE):
        with pytest.raises(ConfigurationError, match="the app's own"):
            sandbox.stand_in(bank.WAREHOUSE, real)
    warehouse = with_table(sandbox.stand_in(bank.WAREHOUSE))

    assert bank.nightly.run().status == "COMPLETED"
    assert numbers(warehouse) == numbers(sandbox.db) == ALL


def test_a_readers_database_needs_a_stand_in_too(sandbox):
    table, found = sa.Table("sources", sa.MetaData(), sa.Column("n", sa.Integer, primary_key=True)), []
    reader = SqlReader(sa.select(table), database=bank.WAREHOUSE)
    step = Chunk("read", reader=reader, writer=lambda items, ctx: found.extend(items))
    assert "stand_in" in sandbox.run_step(step).error.message

    with sandbox.stand_in(bank.WAREHOUSE).begin() as connection:
        table.create(connection)
        connection.execute(table.insert().values(n=7))
    sandbox.run_step(step)
    assert found == [{"n": 7}]


@pytest.mark.parametrize("url", [bank.REPOSITORY, lambda ctx: ENVIRONMENT["BATCH_DATABASE_URL"]])
def test_a_step_that_names_the_real_repository_gets_the_throwaway_one(sandbox, url):
    sandbox.run_step(bank.copying("copy", database=url))

    assert numbers(sandbox.db) == ALL


@pytest.mark.parametrize(
    "given",
    [
        {"database_url": bank.REPOSITORY.replace("app:secret@127.0.0.1", "root@localhost")},
        {"database_url": ENVIRONMENT["BATCH_DATABASE_URL"]},
        {"broker_url": ENVIRONMENT["CELERY_BROKER_URL"]},
        {"broker_url": f"redis://{bank.ADDRESS}/0"},
        {"broker_url": f"redis://:secret@{bank.ADDRESS}".replace("127.0.0.1", "localhost")},
    ],
)
def test_the_apps_own_servers_are_refused_as_throwaway_ones(tmp_path, given):
    options = {"database_url": f"sqlite:///{tmp_path}/db"} | given
    with pytest.raises(ConfigurationError, match="the app's own"), Sandbox("bank", tmp_path, **options):
        pass


def test_a_step_runs_alone_with_given_state(sandbox):
    assert sandbox.run_step(bank.double, job_state={"total": 21}).job_state == {"total": 42}


def test_a_step_runs_alone_with_a_model_or_one_partition(sandbox):
    sandbox.run_step(bank.copy, bank.Day(rows=3))
    sandbox.run_step(bank.spread, partition={"first": 7, "stop": 9})

    assert numbers(sandbox.db) == [0, 1, 2, 7, 8]


@pytest.mark.parametrize(("item", "committed"), [(1, 0), (10, 0), (11, 10), (50, 40)])
def test_a_failure_is_neither_skipped_nor_retried_and_keeps_the_steps_chunks(sandbox, item, committed):
    with sandbox.fail_at("copy", item):
        assert sandbox.run_step(bank.copy).error.type == "InjectedFailure"
    assert numbers(sandbox.db) == ALL[:committed]

    assert sandbox.run_step(bank.copy).counts.read == 50 - committed
    assert numbers(sandbox.db) == ALL


def test_a_failure_shows_up_a_writer_that_repeats_and_not_a_built_in_one(sandbox, tmp_path):
    sent, path = [], tmp_path / "out.csv"
    careless = Chunk("careless", bank.read, lambda items, ctx: sent.extend(items), resume="count")
    careful = Chunk("careful", bank.read, CsvWriter(path, columns=["n"]), lambda n: {"n": n}, resume="count")

    for step in (careless, careful):
        with sandbox.fail_at(step, 20):
            sandbox.run_step(step)
        sandbox.run_step(step)

    assert sorted(sent) == sorted([*ALL, 19])
    assert path.read_text().split() == ["n", *map(str, ALL)]


def test_a_failure_that_never_comes_fails_the_test_and_is_forgotten(sandbox):
    with pytest.raises(AssertionError, match="reached item 51"), sandbox.fail_at("copy", 51):
        sandbox.run_step(bank.copy)
    with pytest.raises(DefinitionError, match="from 1"):
        sandbox.fail_at("copy", 0)

    assert sandbox.run_step(bank.copy, {"rows": 60}).status == "COMPLETED"


def test_a_kill_spares_the_test_itself(sandbox):
    with sandbox.fail_at("copy", 5, kill=True):
        assert "Start a worker" in sandbox.run_step(bank.copy).error.message


@pytest.mark.parametrize("batch_database_url", [os.environ["TEST_DATABASE"]])
def test_a_worker_keeps_to_the_sandbox_too(sandbox, batch_worker):
    with sandbox.fail_at(bank.spread, 11, partition="high"):
        assert bank.nightly.launch().wait(60).error.partition == "high"
    assert numbers(sandbox.db) == ALL[:35]

    assert "stand_in" in bank.nightly.launch().wait(60).error.message

    warehouse = with_table(sandbox.stand_in(bank.WAREHOUSE))
    assert bank.nightly.launch().wait(60).status == "COMPLETED"
    assert numbers(warehouse) == numbers(sandbox.db) == ALL
    assert batch_worker.stop() == 0


def test_the_app_is_as_it_was_afterwards():
    assert servers() == BEFORE
    assert os.environ | {"PYTEST_CURRENT_TEST": ""} == ENVIRONMENT | {"PYTEST_CURRENT_TEST": ""}
    assert bank.app.conf.broker_transport == "redis"
    assert bank.app.conf.batch_database_url == bank.REPOSITORY
    assert list(bank.batch.dispatcher.jobs) == ["nightly"]
