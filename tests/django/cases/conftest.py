"""Django in this process, with DATABASES["default"] on each kind of database in turn.

`database_url`, `db` and `batch` mean what they do elsewhere, but the database already has the project's tables and
ours, all empty. Nothing runs inside a test transaction. Workers inherit the database through the environment.
"""

import contextlib
import json
import os
import shutil

import django
import pytest
from celery import Celery
from django.core.management import call_command
from django.db import connections

from batch_celery import Batch
from tests.django.project.settings import entry

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.django.project.settings"
django.setup()

SERVERS = {"postgresql": "postgres", "mysql": "mariadb"}
KEPT_TABLES = {"batch_version", "batch_repository", "django_migrations"}


@contextlib.contextmanager
def alias_on(alias, url, **changes):
    """Inside the block, `alias` names the database at `url`. `changes` go into its DATABASES entry."""
    before = connections.settings.get(alias)
    urls = json.loads(os.environ.get("BILLING_DATABASES", "{}")) | {alias: url}
    _replace(alias, connections.configure_settings({"default": entry(url) | changes})["default"])
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BILLING_DATABASES", json.dumps(urls))
            yield connections[alias]
    finally:
        _replace(alias, before)


def _replace(alias, settings):
    if alias in connections:
        connections[alias].close()
        del connections[alias], connections.settings[alias]
    if settings:
        connections.settings[alias] = settings


def _empty(connection):
    tables = set(connection.introspection.table_names()) - KEPT_TABLES
    with connection.constraint_checks_disabled(), django.db.transaction.atomic(), connection.cursor() as cursor:
        for table in tables:
            ours = table.startswith(("batch_", "billing_"))
            cursor.execute(f"{'DELETE FROM' if ours else 'DROP TABLE'} {connection.ops.quote_name(table)}")


@pytest.fixture(scope="session")
def server_databases():
    """Making tables is slow on a server, so its database serves every test."""
    return {}


@pytest.fixture(scope="session")
def migrated_sqlite(tmp_path_factory):
    """A folder with migrated SQLite files, for each test to copy."""
    folder = tmp_path_factory.mktemp("migrated")
    with alias_on("default", f"sqlite:///{folder / 'project.sqlite3'}"):
        call_command("migrate", run_syncdb=True, verbosity=0)
    return folder


@pytest.fixture(params=["sqlite", *SERVERS])
def database_url(request, server_databases, tmp_path):
    kind = request.param
    is_new = kind in SERVERS and kind not in server_databases
    if kind == "sqlite":
        shutil.copytree(request.getfixturevalue("migrated_sqlite"), tmp_path, dirs_exist_ok=True)
        url = f"sqlite:///{tmp_path / 'project.sqlite3'}"
    else:
        server = request.getfixturevalue(SERVERS[kind]).start()
        url = server_databases[kind] = server_databases.get(kind) or server.create_database()
    with alias_on("default", url) as connection:
        if is_new:
            call_command("migrate", run_syncdb=True, verbosity=0)
        elif kind in SERVERS:
            _empty(connection)
        yield url


@pytest.fixture
def add_alias():
    """`add_alias("other", url)` adds to DATABASES for this test. Other keywords go into the entry."""
    with contextlib.ExitStack() as stack:
        yield lambda alias, url, **changes: stack.enter_context(alias_on(alias, url, **changes))


@pytest.fixture
def make_batch():
    """Makes a Batch on a new Celery app that has the project's settings, and then those in the keywords."""
    with contextlib.ExitStack() as stack:

        def make(**conf):
            app = stack.enter_context(Celery("test", set_as_current=False, fixups=[]))
            app.config_from_object("django.conf:settings", namespace="CELERY")
            app.conf.update({f"CELERY_{name.upper()}": value for name, value in conf.items()})
            return stack.enter_context(contextlib.closing(Batch(app)))

        yield make


@pytest.fixture
def batch(database_url, make_batch):
    return make_batch()
