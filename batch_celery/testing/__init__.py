"""Pytest fixtures for batch jobs. Pytest loads them only where a conftest.py asks:

pytest_plugins = ["batch_celery.testing"]

PYTEST_DONT_REWRITE keeps pytest from warning a conftest.py that also imports from here.
"""

from collections.abc import Generator, Iterator

import pytest

from batch_celery.django import detection
from batch_celery.testing import worker
from batch_celery.testing.failures import InjectedFailure
from batch_celery.testing.process import LocalProcess
from batch_celery.testing.sandbox import Sandbox

__all__ = ["InjectedFailure", "LocalProcess", "Sandbox"]

_SANDBOX = pytest.StashKey[Sandbox]()
_LOG_CHARACTERS = 20_000


@pytest.fixture
def batch_app() -> str:
    """Override this to name your Celery app, as you do after `celery -A`."""
    pytest.fail(
        "Name your Celery app in conftest.py, as you do after `celery -A`:\n\n"
        '@pytest.fixture\ndef batch_app():\n    return "shop"',
        pytrace=False,
    )


@pytest.fixture
def batch_database_url(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> str:
    """A new SQLite file, or Django's test database. Override this to give each test an empty database on a server."""
    if detection.is_testing():
        from batch_celery.testing import django_databases

        if url := django_databases.repository_url(worker.load(request.getfixturevalue("batch_app")).app):
            return url.render_as_string(hide_password=False)
    return f"sqlite:///{tmp_path_factory.mktemp('batch-database') / 'batch.sqlite3'}"


@pytest.fixture
def batch_broker_url() -> str:
    """No broker. Override this to give each test one of its own."""
    return "batch://"


@pytest.fixture
def batch_sandbox(
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    batch_app: str,
    batch_database_url: str,
    batch_broker_url: str,
) -> Iterator[Sandbox]:
    """Your app's Batch, moved to a throwaway database and broker for this test."""
    folder = tmp_path_factory.mktemp("batch-sandbox")
    with Sandbox(batch_app, folder, database_url=batch_database_url, broker_url=batch_broker_url) as sandbox:
        request.node.stash[_SANDBOX] = sandbox
        yield sandbox


@pytest.fixture
def batch_worker(batch_sandbox: Sandbox) -> LocalProcess:
    """A real worker on the sandbox's database, ready for `job.launch()`."""
    return batch_sandbox.start_worker()


@pytest.hookimpl(tryfirst=True)  # pytest-django then orders the tests by their marks.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Under pytest-django, a sandbox needs the test database, and rows that are really committed."""
    if config.pluginmanager.has_plugin("django") and detection.is_installed():
        for item in items:
            if "batch_sandbox" in getattr(item, "fixturenames", ()):
                mark = item.get_closest_marker("django_db") or pytest.mark.django_db.mark
                options = {name: value for name, value in mark.kwargs.items() if name != "transaction"}
                item.add_marker(pytest.mark.django_db(True, *mark.args[1:], **options), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and _SANDBOX in item.stash:
        for process in item.stash[_SANDBOX].workers:
            report.sections.append((f"Log of {process.name}", process.log()[-_LOG_CHARACTERS:]))
    return report
