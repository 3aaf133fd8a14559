"""`Batch`, which puts the API together with the features that are built on it."""

from celery import Celery

from batch_celery import flower
from batch_celery.api.batch import BaseBatch
from batch_celery.django import detection
from batch_celery.django.joining import join_django
from batch_celery.pipelines.extension import PipelineExtension


class Batch(BaseBatch):
    """Adds batch jobs to `app`. Its settings are read on first use, so they may be set afterwards."""

    def __init__(self, app: Celery) -> None:
        # Every process gets every extension, since any process may end a job that another one's pipeline waits for.
        super().__init__(app, [PipelineExtension()], participants=[join_django])
        detection.install(self.dispatcher)
        # Flower has no plugin API and loads only the user's app.
        flower.install(app)
