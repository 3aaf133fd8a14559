"""A Django project's answers to the engine: the repository's database, aliases, and `atomic()`."""

import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from pathlib import Path

import sqlalchemy as sa
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections

from batch_celery.django import databases, detection, launching, test_runs
from batch_celery.engine.framework import Framework
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.errors import ConfigurationError
from batch_celery.model.context import StepContext
from batch_celery.model.settings import DEFAULT_FILE
from batch_celery.repository import schema


class Django(Framework):
    _opened_outside_tests: str | sa.URL | None = None
    """The repository's alias or URL, if no test run had begun when it was read."""

    def repository_url(self, given: str | sa.URL | None) -> str | sa.URL:
        if not detection.is_testing():
            self._opened_outside_tests = given or DEFAULT_DB_ALIAS
        if given is not None:
            return self.database_url(given)
        url = self.database_url(DEFAULT_DB_ALIAS)
        if not detection.is_testing():
            _require_no_earlier_file(sa.make_url(url))
        return url

    def database_url(self, given: str | sa.URL, *, read_only: bool = False) -> str | sa.URL:
        alias = alias_named(given)
        if alias is None:
            return given
        test_runs.require_test_database(alias)
        return databases.url_of(alias, read_only=read_only)

    def launch(self, repository: Repository, work: Callable[[RepositoryTransaction], int]) -> int | None:
        return launching.launch(repository, work)

    def change(
        self, repository: Repository, execution_id: int | None
    ) -> AbstractContextManager[RepositoryTransaction] | None:
        return launching.change(repository, execution_id)

    def uncommitted(
        self, repository: Repository, execution_id: int | None
    ) -> AbstractContextManager[sa.Connection] | None:
        return launching.uncommitted(repository, execution_id)

    def before_use(self) -> None:
        # pytest imports the project before the test run begins. Making a test database opens the repository afresh.
        if self._opened_outside_tests and detection.is_testing() and (alias := alias_named(self._opened_outside_tests)):
            raise test_runs.no_test_database(alias)

    def between_transactions(self) -> AbstractContextManager[None]:
        return launching.between_transactions()

    def watching_calls(self, ctx: StepContext) -> AbstractContextManager[None]:
        from batch_celery.django.writing.unsaved import watching_calls  # Most processes run no ForEach.

        return watching_calls(ctx)

    def close_connections(self) -> None:
        connections.close_all()

    def before_run(self) -> None:
        launching.require_no_transaction()


def alias_named(given: str | sa.URL) -> str | None:
    """The alias that a setting means, or None if it means just its URL."""
    # Anything that could hold a password is left to the URL's parser, whose errors do not show it.
    if isinstance(given, str) and not {":", "@", "=", "/"} & set(given):
        return given
    return test_runs.alias_of_real(given)


def _require_no_earlier_file(url: sa.URL) -> None:
    """Refuse to leave the jobs in the default file behind. Those that have completed could then run again."""
    for folder in (Path.cwd(), getattr(settings, "BASE_DIR", None)):
        if folder is not None and str(path := Path(folder, DEFAULT_FILE).resolve()) != url.database and _has_jobs(path):
            raise ConfigurationError(
                f"{path} holds this app's batch jobs, but with batch_celery.django in INSTALLED_APPS they are looked "
                "for in DATABASES['default']. To go on with the file, add "
                f"CELERY_BATCH_DATABASE_URL = 'sqlite:///{path}' to Django's settings. To start afresh, set that to "
                "'default' or move the file away. Jobs that have completed can then be launched again, and failed "
                "ones start from the beginning."
            )


def _has_jobs(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as connection:
            return connection.execute(f"SELECT 1 FROM {schema.instances.name} LIMIT 1").fetchone() is not None
    except sqlite3.Error as error:
        # A file that cannot be read may well have jobs.
        return "no such table" not in str(error)
