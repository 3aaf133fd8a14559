"""`Batch`, which puts the API together with the features that are built on it."""

from collections.abc import Iterable

from celery import Celery

from batch_celery import flower
from batch_celery.alerts.extension import AlertExtension
from batch_celery.api.batch import BaseBatch
from batch_celery.django import detection
from batch_celery.django.joining import join_django
from batch_celery.pipelines.extension import PipelineExtension
from batch_celery.runtime.transaction.step_transaction import ParticipantFactory
from batch_celery.schedules.control import Schedules
from batch_celery.schedules.extension import ScheduleExtension


class Batch(BaseBatch):
    """Adds batch jobs to `app`. Its settings are read on first use, so they may be set afterwards.

    `sessions` lists the app's own `sessionmaker` or `scoped_session` objects, to join each step's transaction.
    """

    def __init__(self, app: Celery, *, sessions: Iterable[object] = ()) -> None:
        participants: list[ParticipantFactory] = [join_django]
        if sessions:
            # SQLAlchemy's ORM is slow to import.
            from batch_celery.runtime.app_sessions.participant import joining

            participants.append(joining(sessions))
        # Every process gets every extension, since any process may end a job that another one's pipeline waits for.
        scheduling = ScheduleExtension()
        extensions = [PipelineExtension(), AlertExtension(self.execution), scheduling]
        super().__init__(app, extensions, participants=participants)
        self.schedules = Schedules(self, scheduling)
        detection.install(self.dispatcher)
        # Flower has no plugin API and loads only the user's app.
        flower.install(app)
