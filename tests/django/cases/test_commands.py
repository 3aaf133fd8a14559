"""`manage.py migrate` and `manage.py flush`."""

import io
import weakref

import pytest
from django.core.management import CommandError, call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import connections, transaction
from django.db.migrations.loader import MigrationLoader
from django.test import override_settings

from batch_celery import Tasklet
from batch_celery.django import detection, test_runs
from batch_celery.errors import ConfigurationError
from batch_celery.repository import migrate


@pytest.fixture(autouse=True)
def no_batches_of_other_tests(monkeypatch):
    monkeypatch.setattr(detection, "dispatchers", weakref.WeakSet())


@pytest.fixture
def empty(add_alias, tmp_path):
    return add_alias("default", f"sqlite:///{tmp_path / 'empty.sqlite3'}")


def manage(*words):
    output = io.StringIO()
    call_command(*words, stdout=output)
    return output.getvalue()


def has_tables(alias="default"):
    return "batch_execution" in connections[alias].introspection.table_names()


def test_each_revision_has_a_migration():
    ((_, latest),) = MigrationLoader(None).graph.leaf_nodes("batch_celery")
    assert latest.endswith(f"_revision_{migrate.REVISION}")


def test_check_and_plan_show_what_migrate_then_does(empty, make_batch):
    job = make_batch().job("greet", Tasklet("greet", lambda ctx: None))
    with transaction.atomic(), pytest.raises(ConfigurationError, match=r"manage\.py migrate"):
        job.launch()
    assert "Create or upgrade the batch_ tables" in manage("migrate", "--plan").replace("Raw Python operation -> ", "")
    with pytest.raises(SystemExit):
        manage("migrate", "--check")
    assert not has_tables()

    manage("migrate")
    manage("migrate", "--check")
    assert "No changes" in manage("makemigrations", "batch_celery", "--check")
    manage("migrate", "batch_celery", "zero")
    assert has_tables()


def test_migrate_upgrades_the_tables_of_an_earlier_version(empty, make_batch, monkeypatch):
    from alembic.script import ScriptDirectory

    walk = ScriptDirectory.iterate_revisions
    with monkeypatch.context() as patch:
        patch.setattr(ScriptDirectory, "iterate_revisions", lambda scripts, _, found: walk(scripts, "0001", found))
        make_batch().migrate()
    manage("migrate")
    assert make_batch().migrate() == migrate.REVISION


def test_only_the_repositorys_database_gets_the_tables(empty, make_batch, add_alias, tmp_path):
    add_alias("jobs", f"sqlite:///{tmp_path / 'jobs.sqlite3'}")
    make_batch(batch_database_url="jobs")
    manage("migrate")
    assert (has_tables(), has_tables("jobs")) == (False, False)
    manage("migrate", "--database=jobs")
    assert (has_tables(), has_tables("jobs")) == (False, True)


def test_a_router_can_forbid_the_tables(empty):
    class Router:
        def allow_migrate(self, db, app_label, **hints):
            return app_label != "batch_celery"

    with override_settings(DATABASE_ROUTERS=[Router()]):
        manage("migrate")
    assert not has_tables()


def test_migrate_tells_of_jobs_in_the_default_file(empty, make_batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_batch(batch_database_url="sqlite:///batch.sqlite3").job("once", Tasklet("once", lambda ctx: None)).run()
    make_batch()
    with pytest.raises(CommandError, match="To go on with the file"):
        manage("migrate")


def test_only_a_confirmed_flush_deletes_the_history(batch, monkeypatch):
    job = batch.job("greet", Tasklet("greet", lambda ctx: None))
    job.run()
    emit_post_migrate_signal(0, False, "default")  # Data migrations do this to get their permissions.
    monkeypatch.setattr("builtins.input", lambda _: "no")
    manage("flush")
    assert len(batch.executions()) == 1

    monkeypatch.setattr("builtins.input", lambda _: "yes")
    manage("flush")
    assert batch.executions() == []
    assert job.run().status == "COMPLETED"


def test_migrate_follows_the_settings_although_nothing_has_imported_the_celery_app(empty, add_alias, tmp_path):
    add_alias("jobs", f"sqlite:///{tmp_path / 'jobs.sqlite3'}")
    with override_settings(CELERY_BATCH_DATABASE_URL="jobs"):
        manage("migrate")
        manage("migrate", "--database=jobs")
    assert (has_tables(), has_tables("jobs")) == (False, True)


def test_a_repository_that_was_opened_before_the_tests_began_is_not_used(empty, make_batch, monkeypatch):
    manage("migrate")
    batch = make_batch()
    job = batch.job("greet", Tasklet("greet", lambda ctx: None))
    assert batch.executions() == []  # As a module might, while pytest collects the tests.
    monkeypatch.setattr(test_runs, "_real", {})
    test_runs.remember_real_databases()
    monkeypatch.setattr(detection, "is_testing", lambda: True)

    for use in (job.launch, job.run, batch.executions):
        with pytest.raises(ConfigurationError, match="no test database"):
            use()
