"""The project's Celery app. A module with jobs for a worker imports `app` and `batch`, and is named after -A."""

import os

from celery import Celery

from batch_celery import Batch

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.django.project.settings")

app = Celery("project")
app.config_from_object("django.conf:settings", namespace="CELERY")
batch = Batch(app)
