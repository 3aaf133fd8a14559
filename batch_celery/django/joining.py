"""Has Django's ORM join each step's transaction. Django is imported only if the app has imported it."""

import os
import sys

from batch_celery.runtime.transaction.participant import Participant
from batch_celery.runtime.transaction.step_transaction import StepTransaction


def join_django(transaction: StepTransaction) -> Participant | None:
    conf = sys.modules.get("django.conf")
    if conf is None or not (conf.settings.configured or os.environ.get(conf.ENVIRONMENT_VARIABLE)):
        return None
    from batch_celery.django.orm.participant import DjangoParticipant

    return DjangoParticipant(transaction)
