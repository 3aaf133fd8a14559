"""Points an app at a test's database, broker and result backend, and restores the real ones afterwards."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import sqlalchemy as sa
from celery import Celery

from batch_celery.batch import Batch
from batch_celery.db import connections
from batch_celery.db.database import Database
from batch_celery.db.dialects import dialect_named
from batch_celery.dispatch import config
from batch_celery.dispatch.config import SCHEME
from batch_celery.dispatch.internals import celery_app
from batch_celery.django import detection
from batch_celery.engine.framework import Framework
from batch_celery.engine.repository import Repository
from batch_celery.errors import ConfigurationError, StepError
from batch_celery.model.raising import contextmanager
from batch_celery.model.settings import BROKER, DATABASE, Settings

_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306, "redis": 6379, "amqp": 5672, "pyamqp": 5672}
_BROKER_URLS = ("broker_url", "broker_read_url", "broker_write_url")
# Each of these would win over its part of the test's broker URL.
_BROKER_PARTS = ("transport", "user", "password", "vhost", "port", "use_ssl", "login_method")


def real_databases(app: Celery) -> list[sa.URL]:
    """What the app's settings and the environment name as the repository."""
    values = [value for value in (os.environ.get("BATCH_DATABASE_URL"), app.conf.get("batch_database_url")) if value]
    found = []
    for value in values or [Settings.load(lambda _: None, has_broker=False).database_url]:
        with suppress(ConfigurationError):  # A placeholder, where the real one is set only in production.
            found.append(connections.parse_url(value, "batch_database_url"))
    return found


def check_database(database: sa.URL, real: Sequence[sa.URL]) -> None:
    if _identity(database) in map(_identity, real):
        raise ConfigurationError(
            f"The tests were given {connections.describe(database)}, which is one of the app's own databases. "
            "Give them an empty database that no setting names."
        )


def check_broker(app: Celery, broker_url: str) -> None:
    if broker_url.startswith((f"{SCHEME}://", "memory://")):
        return
    real = [app.conf.get("broker_url"), *(getattr(app.conf, name) for name in _BROKER_URLS)]
    if any(_broker_identities(broker_url) & _broker_identities(each) for each in real if each):
        raise ConfigurationError(
            "The tests were given the app's own broker, where their worker would take real tasks. "
            "Have the fixture batch_broker_url give one that no setting names."
        )


def environment(app: Celery, database: sa.URL, broker_url: str) -> dict[str, str]:
    """The variables that name the test's servers. They override every setting, and child processes inherit them."""
    mode = os.environ.get("BATCH_MODE") or app.conf.get("batch_mode") or BROKER
    backend = "cache+memory://" if app.conf.result_backend else ""
    return {
        "BATCH_DATABASE_URL": database.render_as_string(hide_password=False),
        "BATCH_MODE": DATABASE if broker_url.startswith(f"{SCHEME}://") else mode,
        **dict.fromkeys(("CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL"), broker_url),
        "CELERY_RESULT_BACKEND": backend,
        # The `celery` command copies these two over Celery's own.
        "BROKER_URL": broker_url,
        "RESULT_BACKEND": backend,
    }


@contextmanager
def redirected(batch: Batch, variables: Mapping[str, str]) -> Iterator[None]:
    """Inside the block the app uses only the servers in `variables`, which come from `environment`."""
    app, database_url, broker_url = batch.app, variables["BATCH_DATABASE_URL"], variables["CELERY_BROKER_URL"]
    load_settings = config.load_settings

    def settings(app: Celery, framework: Framework) -> Settings:
        return dataclasses.replace(load_settings(app, Framework()), database_url=database_url)

    changes: dict[str, object] = {f"broker_{part}": None for part in _BROKER_PARTS}
    changes |= {"broker_transport_options": {}, "result_backend_transport_options": {}}
    # For the user's code, which may open connections of its own from these settings.
    changes |= {"batch_database_url": database_url, "broker_url": broker_url}
    # A spawned pool process would import the app afresh, and so without any of this.
    changes |= celery_app.FORKED_POOL
    batch.close()
    with ExitStack() as stack:
        for name, value in variables.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            os.environ[name] = value
        # The variables are not enough: any module may write over them with a .env file, whenever it is imported.
        urls: dict[str, str | None] = dict.fromkeys(_BROKER_URLS, broker_url)
        urls["result_backend"] = variables["CELERY_RESULT_BACKEND"] or None
        stack.enter_context(celery_app.reconfigured(app, urls, changes))
        stack.enter_context(mock.patch.object(config, "load_settings", settings))
        stack.enter_context(celery_app.uncached(batch.dispatcher, "repository"))
        stack.callback(batch.close)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class StandIns:
    """The databases that take the place of steps' `database=`. Their URLs are in files, for workers to read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, real: sa.URL, stand_in: sa.URL) -> None:
        self._url_file(real).write_text(stand_in.render_as_string(hide_password=False), encoding="utf-8")

    def default_for(self, real: sa.URL) -> str:
        file = self._url_file(real)
        return file.read_text(encoding="utf-8") if file.exists() else f"sqlite:///{file.with_suffix('.sqlite3')}"

    @contextmanager
    def enforced(self) -> Iterator[None]:
        with self._replacing("step_database", read_only=False), self._replacing("source_database", read_only=True):
            yield

    def _replacing(self, method: str, *, read_only: bool) -> AbstractContextManager[object]:
        open_database: Callable[..., Database] = getattr(Repository, method)

        def stand_in(repository: Repository, value: str | sa.URL, setting: str, *rest: Any) -> Database:
            named = repository.framework.database_url(value, read_only=read_only)
            if named is not value and detection.is_testing():  # It is one of Django's test databases.
                return open_database(repository, named, setting, *rest)
            url = connections.parse_url(named, setting)
            if not self._url_file(url).exists():
                raise StepError(
                    f"A test may not use {connections.describe(url)}, which is {setting}. "
                    "Call batch_sandbox.stand_in(that_url) first, to put a throwaway database in its place."
                )
            return open_database(repository, self.default_for(url), setting, *rest)

        return mock.patch.object(Repository, method, stand_in)

    def _url_file(self, url: sa.URL) -> Path:
        return self.folder / f"{hashlib.sha256(repr(_identity(url)).encode()).hexdigest()[:16]}.url"


def _identity(url: sa.URL) -> tuple[object, ...]:
    """What identifies a database. The user, the password and the driver do not."""
    backend = dialect_named(url.get_backend_name()).names[0]
    return backend, url.query.get("host", _host(url.host)), url.port or _DEFAULT_PORTS.get(backend), url.database


def _broker_identities(urls: str | Sequence[str]) -> set[tuple[object, ...]]:
    """What identifies each broker in `urls`. A URL with no path means Redis's database 0, or RabbitMQ's host /."""
    found: set[tuple[object, ...]] = set()
    for text in urls.split(";") if isinstance(urls, str) else urls:
        with suppress(ValueError):  # A placeholder.
            url = urlsplit(text)
            name = url.path.strip("/")
            found.add((_host(url.hostname), url.port or _DEFAULT_PORTS.get(url.scheme), "" if name == "0" else name))
    return found


def _host(name: str | None) -> str:
    return "localhost" if name is None or name in ("127.0.0.1", "::1") else name.lower()
