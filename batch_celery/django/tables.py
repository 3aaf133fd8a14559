"""Our tables under `manage.py migrate` and `manage.py flush`."""

from contextlib import closing
from typing import Any

from celery import Celery, current_app
from django.core.management import CommandError
from django.core.management.color import no_style
from django.db import DEFAULT_DB_ALIAS, connections, router

from batch_celery.alerts import deadlines  # noqa: F401 (It adds the table of deadlines to the schema.)
from batch_celery.db.connections import parse_url
from batch_celery.dispatch import config
from batch_celery.django import databases, detection, test_runs
from batch_celery.django.framework import Django, alias_named
from batch_celery.engine.step_database import checkpoints
from batch_celery.errors import BatchError
from batch_celery.pipelines.store import stored_run  # noqa: F401 (It adds the tables of pipelines to the schema.)
from batch_celery.repository import schema
from batch_celery.repository.storage import Storage

# These describe the repository and the workers that are running, which register only when they start.
_KEPT_BY_FLUSH = (schema.repository, schema.definitions, schema.jobs, schema.nodes, schema.subscriptions)


def upgrade(apps: object, schema_editor: Any) -> None:
    """Create or upgrade the batch_ tables."""
    try:
        _upgrade(schema_editor.connection.alias)
    except BatchError as error:
        raise CommandError(str(error)) from error


def after_migrate(using: str, **signal: Any) -> None:
    """A test database needs the tables even if migrations are switched off. `flush` sends this too, with no plan."""
    if detection.is_testing() and "plan" in signal:
        test_runs.adopt(connections[using])
        if router.allow_migrate(using, "batch_celery"):
            _upgrade(using)


def flush(alias: str) -> None:
    """Delete the history of every job, since the rows that they worked on are gone."""
    connection = connections[alias]
    ours = {checkpoints.name, *schema.metadata.tables} - {table.name for table in _KEPT_BY_FLUSH}
    if names := sorted(ours.intersection(connection.introspection.table_names())):
        connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), names, reset_sequences=False))


def _upgrade(alias: str) -> None:
    connection: Any = connections[alias]
    if detection.is_testing() and (connection.vendor == "sqlite" and connection.is_in_memory_db()):
        return  # The project's other tests must still run. One that uses a job is told what to set.
    for app in [dispatcher.app for dispatcher in detection.dispatchers] or [_app_without_batch()]:
        if _is_repository(alias, config.setting(app, "batch_database_url")):
            with closing(Storage(config.load_settings(app, Django()))) as storage:
                storage.upgrade()


def _app_without_batch() -> Celery:
    """`manage.py` may not have imported the project's Celery app. Its settings are then read from Django's."""
    if config.setting(current_app, "batch_database_url") is not None:
        return current_app
    app = Celery(set_as_current=False, fixups=[])
    app.config_from_object("django.conf:settings", namespace="CELERY")
    return app


def _is_repository(alias: str, given: Any) -> bool:
    if named := DEFAULT_DB_ALIAS if given is None else alias_named(given):
        return named == alias
    return alias in databases.aliases_of(parse_url(given, "batch_database_url"))
