"""Keeps jobs on the test databases while Django's test runner or pytest-django runs."""

import copy
import functools
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from batch_celery.db.connections import parse_url
from batch_celery.django import databases, detection
from batch_celery.errors import ConfigurationError

ADDRESS = ("HOST", "PORT", "NAME")
"""The keys of a DATABASES entry that say which database it is."""

_real: dict[str, dict[str, Any]] = {}
"""The address of each alias as the settings gave it. A test run changes the entries in place."""


def remember_real_databases() -> None:
    for alias, entry in connections.settings.items():
        _real.setdefault(alias, {key: entry[key] for key in ADDRESS})


def is_real(alias: str) -> bool:
    """Whether the alias still names the database in the settings, and the settings do not give that one to tests."""
    entry = connections.settings.get(alias)
    if entry is None or str(entry["NAME"]) == str(entry["TEST"]["NAME"]):
        return False
    return _real.get(alias) == {key: entry[key] for key in ADDRESS}


def require_test_database(alias: str) -> None:
    if detection.is_testing() and is_real(alias):
        raise no_test_database(alias)


def no_test_database(alias: str) -> ConfigurationError:
    return ConfigurationError(
        f"This test has no test database for DATABASES[{alias!r}] that jobs can reach, and they may not use the real "
        f"one. List {alias!r} in the `databases` of a TransactionTestCase, or of "
        'pytest.mark.django_db(transaction=True). For SQLite, also name a file in the entry\'s "TEST": {"NAME": ...}.'
    )


def real_urls() -> dict[str, sa.URL]:
    """The database that the settings gave each alias. Replicas, and those that jobs cannot use, are left out."""
    found = {}
    for alias in _real:
        if alias in connections and not connections.settings[alias]["TEST"]["MIRROR"]:
            with suppress(ConfigurationError, ImproperlyConfigured):
                real = copy.copy(connections[alias])
                real.settings_dict = real.settings_dict | _real[alias]
                found[alias] = databases.url_from(real, alias)
    return found


def alias_of_real(given: str | sa.URL) -> str | None:
    """In a test run: the alias whose real database a URL names. Its test database is used instead."""
    if detection.is_testing():
        with suppress(ConfigurationError):  # Its user reports that, with the setting's name.
            wanted = databases.identity(parse_url(given, "the URL"))
            return next((alias for alias, url in real_urls().items() if databases.identity(url) == wanted), None)
    return None


def adopt(connection: Any) -> None:
    """Called when a test database has been made. Our connections must be closed before it is copied or dropped."""
    _reset_batches()
    creation = connection.creation
    if "destroy_test_db" not in vars(creation):
        # Django sends no signal for either.
        creation.clone_test_db = _after_closing(connection, creation.clone_test_db)
        creation.destroy_test_db = _after_closing(connection, creation.destroy_test_db)


def _after_closing(connection: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        _reset_batches()
        if connection.vendor == "sqlite" and not connection.is_in_memory_db():
            # The last connection to close moves the write-ahead log into the file, which is all that Django copies.
            connection.close()
            suffix = options.get("suffix")
            entry = connection.creation.get_test_db_clone_settings(suffix) if suffix else connection.settings_dict
            for ending in ("-live", "-live-wal", "-live-shm"):
                Path(f"{entry['NAME']}{ending}").unlink(missing_ok=True)
            shutil.rmtree(f"{entry['NAME']}-nodes", ignore_errors=True)
        return method(*arguments, **options)

    return call


def _reset_batches() -> None:
    for dispatcher in list(detection.dispatchers):
        dispatcher.reset()
