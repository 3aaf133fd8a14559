"""Has Django's ORM join each step's transaction. Django is imported only if the app has imported it."""

import sys

from batch_celery.django import detection
from batch_celery.runtime.transaction.participant import Participant
from batch_celery.runtime.transaction.step_transaction import StepTransaction


def join_django(transaction: StepTransaction) -> Participant | None:
    if "django.conf" not in sys.modules or not detection.has_settings():
        return None
    from batch_celery.django.orm.participant import DjangoParticipant

    return DjangoParticipant(transaction)
