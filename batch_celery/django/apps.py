"""The entry in INSTALLED_APPS."""

from django.apps import AppConfig


class BatchCeleryConfig(AppConfig):
    name = "batch_celery.django"
    label = "batch_celery"
    verbose_name = "Batch jobs"
