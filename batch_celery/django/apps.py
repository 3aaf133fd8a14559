"""The entry in INSTALLED_APPS."""

from typing import Any

from django.apps import AppConfig
from django.db.models.signals import post_migrate

from batch_celery.django import test_runs


class BatchCeleryConfig(AppConfig):
    name = "batch_celery.django"
    label = "batch_celery"
    verbose_name = "Batch jobs"

    def ready(self) -> None:
        test_runs.remember_real_databases()
        post_migrate.connect(_after_migrate, sender=self)


def _after_migrate(**signal: Any) -> None:
    from batch_celery.django import tables

    tables.after_migrate(**signal)
