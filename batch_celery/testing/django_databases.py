"""Django's test databases, for a sandbox and its workers. Only a Django project imports this."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from celery import Celery
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from batch_celery.dispatch import config
from batch_celery.django import databases, detection, test_runs
from batch_celery.django.framework import Django, alias_named
from batch_celery.errors import ConfigurationError

_PASSED_ON = ("ENGINE", "USER", "PASSWORD", *test_runs.ADDRESS)

Entries = dict[str, dict[str, str]]


def repository_url(app: Celery) -> sa.URL | None:
    """The test database that takes the place of the app's repository, if that is one of Django's databases."""
    given = config.setting(app, "batch_database_url")
    alias = DEFAULT_DB_ALIAS if given is None else alias_named(given)
    return sa.make_url(Django().database_url(alias)) if alias and detection.is_installed() else None


def real_and_test() -> Iterator[tuple[sa.URL, sa.URL | None]]:
    """Each of the project's real databases, with its test database if this run has made one."""
    for alias, real in test_runs.real_urls().items():
        test = None
        with suppress(ConfigurationError):  # It is in memory.
            test = None if test_runs.is_real(alias) else databases.url_of(alias)
        if test is None or databases.identity(test) != databases.identity(real):
            yield real, test


def for_worker() -> str:
    """Where each alias leads in this process. One in memory is left out, since no other process can reach it."""
    shared = [each for each in connections.all() if not (each.vendor == "sqlite" and each.is_in_memory_db())]  # type: ignore[attr-defined]
    return json.dumps({each.alias: _as_text(each.settings_dict) for each in shared})


def use_in_worker(text: str) -> None:
    """Point this process's aliases where the test's lead. One that still names its real database cannot connect."""
    tests: Entries = json.loads(text)
    connections.close_all()
    blocked = set()
    for alias, entry in connections.settings.items():
        own = _as_text(entry)
        test = tests.get(alias)
        if test is None or (all(test[key] == own[key] for key in test_runs.ADDRESS) and not _is_for_tests(entry)):
            blocked.add(alias)
        else:
            entry.update({key: value for key, value in test.items() if value != own[key]})
            entry["TEST"]["NAME"] = entry["NAME"]
    connect = BaseDatabaseWrapper.connect

    def connect_unless_blocked(connection: Any) -> None:
        if connection.alias in blocked:
            raise test_runs.no_test_database(connection.alias)
        connect(connection)

    BaseDatabaseWrapper.connect = connect_unless_blocked  # type: ignore[method-assign,assignment]


def set_up_environment() -> None:
    """As in the test's own process. Among other things, email is then kept in memory."""
    from django.test.utils import setup_test_environment

    setup_test_environment(debug=False)


def _as_text(entry: dict[str, Any]) -> dict[str, str]:
    return {key: str(entry[key] or "") for key in _PASSED_ON}


def _is_for_tests(entry: dict[str, Any]) -> bool:
    return str(entry["NAME"]) == str(entry["TEST"]["NAME"])
