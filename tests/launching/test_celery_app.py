"""How a Batch sits in the user's Celery app."""

import copy
import socket
from contextlib import closing
from datetime import date, timedelta
from types import SimpleNamespace

import pytest
from celery import Celery, chain

from batch_celery import Batch, BatchError, ConfigurationError, InvalidParameters, RepositoryUnavailable
from tests.flows.scripted import step
from tests.launching.test_instances import Plain


def one():
    return 1


def new_app(**options):
    return Celery("shop", set_as_current=False, **options)


def test_no_setting_of_the_app_changes(sqlite_url):
    app = new_app(broker="memory://")
    app.conf.update(batch_database_url=sqlite_url, task_acks_late=True, task_routes={"mine": "slow"})
    before = copy.deepcopy(dict(app.conf))

    with closing(Batch(app)) as batch:
        job = batch.job("job", step("a"))
        job.run()
        job.launch(new=True)
        job.s().delay()
        mine = app.task(name="mine", shared=False)(one)

        assert dict(app.conf) == before
        assert (mine.acks_late, mine.apply().get()) == (True, 1)
        assert not [name for name in new_app().tasks if name.startswith("batch.")]


def test_settings_come_through_a_namespace_even_if_they_are_loaded_later(sqlite_url):
    app = new_app()
    batch = Batch(app)
    batch.job("job", step("a")).s()
    django = SimpleNamespace(
        CELERY_BROKER_URL="memory://",
        CELERY_BATCH_DATABASE_URL=sqlite_url,
        CELERY_BATCH_MODE="database",
        CELERY_BATCH_REMOVE_AFTER=timedelta(minutes=2),
    )

    app.config_from_object(django, namespace="CELERY")

    assert (batch.settings.database_url, batch.settings.mode, batch.settings.remove_after) == (
        sqlite_url,
        "database",
        120,
    )


def test_the_environment_overrides_the_app(sqlite_url, monkeypatch):
    app = new_app(broker="memory://")
    app.conf.update(batch_database_url="postgresql://unused/shop", batch_mode="broker", batch_remove_after=60)
    for name, value in {"DATABASE_URL": sqlite_url, "MODE": "database", "REMOVE_AFTER": "45"}.items():
        monkeypatch.setenv(f"BATCH_{name}", value)

    settings = Batch(app).settings

    assert (settings.database_url, settings.mode, settings.remove_after) == (sqlite_url, "database", 45)


@pytest.mark.parametrize(
    ("configured", "variable", "expected"),
    [(None, "", True), (False, "", False), (True, "False", False), (True, "0", False), (False, "on", True)],
)
def test_continuation_is_on_unless_the_app_or_the_environment_turns_it_off(configured, variable, expected, monkeypatch):
    app = new_app(broker="batch://")
    app.conf.batch_continuation = configured
    monkeypatch.setenv("BATCH_CONTINUATION", variable)

    assert Batch(app).settings.continuation is expected


@pytest.mark.parametrize(
    ("broker", "settings", "problem"),
    [
        ("memory://", {}, "batch_database_url is not set"),
        ("batch://", {"batch_mode": "broker"}, "batch:// is not a broker"),
        ("batch://", {"batch_mode": "sql"}, "batch_mode must be 'broker' or 'database', but is 'sql'"),
        ("batch://", {"batch_remove_after": "soon"}, "batch_remove_after must be a positive number"),
        ("batch://", {"batch_continuation": "maybe"}, "batch_continuation must be true or false, but is 'maybe'"),
        ("batch://", {"batch_database_url": "shop"}, "batch_database_url"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_created(broker, settings, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = new_app(broker=broker)
    app.conf.update(settings)

    with pytest.raises(ConfigurationError, match=problem):
        Batch(app).job("job", step("a")).launch()
    assert list(tmp_path.iterdir()) == []


def test_an_unreachable_database_is_named_without_its_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        app, address = new_app(broker="batch://"), f"127.0.0.1:{closed.getsockname()[1]}"
        app.conf.batch_database_url = f"postgresql+psycopg://shop:hunter2@{address}/shop"

        with pytest.raises(RepositoryUnavailable, match=address) as error:
            Batch(app).job("job", step("a")).launch()

    assert "hunter2" not in str(error.value)


def test_with_no_broker_a_signature_launches_at_once(sqlite_batch, caplog):
    signature = sqlite_batch.job("job", step("a")).s({"day": date(2026, 1, 2)})

    assert sqlite_batch.execution(signature.delay().get()).params == {"day": date(2026, 1, 2)}
    assert [signature.delay().get()] == [each.id for each in sqlite_batch.executions()]
    assert [(each.levelname, "is already running" in each.message) for each in caplog.records] == [("WARNING", True)]


def test_with_no_broker_a_canvas_or_a_delay_is_refused_and_launches_nothing(sqlite_batch):
    job = sqlite_batch.job("job", step("a"))

    for send in (chain(job.s({"day": 1}), job.s({"day": 2})).delay, lambda: job.s().apply_async(countdown=60)):
        with pytest.raises(BatchError, match="Use a flow, or a broker"):
            send()
    assert sqlite_batch.executions() == []


def test_a_signature_checks_the_names_of_its_parameters_when_it_is_made(sqlite_batch):
    with pytest.raises(InvalidParameters, match="no parameter 'dya'"):
        sqlite_batch.job("job", step("a"), params=Plain).s({"dya": 1})


def test_a_message_for_a_new_instance_launches_once_however_often_it_is_delivered(batch):
    signature = batch.job("job", step("a")).s(new=True)

    ids = [signature.apply(task_id=task_id).get() for task_id in ("one", "one", "two")]

    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(("kwargs", "params"), [({}, {}), ({"params": {"day": 1}}, {"day": 1})])
def test_a_schedule_can_name_the_launch_task_with_plain_arguments(sqlite_batch, kwargs, params):
    sqlite_batch.job("job", step("a"))

    result = sqlite_batch.app.tasks["batch.launch"].delay(job="job", **kwargs)

    assert sqlite_batch.execution(result.get()).params == params


@pytest.mark.usefixtures("first_use")
def test_first_use_logs_nothing_of_alembic(sqlite_batch, caplog):
    with caplog.at_level("INFO"):
        assert sqlite_batch.executions() == []

    assert [record.message for record in caplog.records if record.name.startswith("alembic")] == []
