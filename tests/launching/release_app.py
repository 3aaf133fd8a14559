"""The workers' release of a job, which may have other steps than the one that its callers hold."""

import os

from celery import Celery

from batch_celery import Batch, Flow
from tests.flows.scripted import step

app = Celery("release", set_as_current=False)
batch = Batch(app)
batch.job("job", Flow(*map(step, os.environ["STEPS"].split())))
