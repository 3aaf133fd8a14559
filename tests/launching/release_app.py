"""The workers' release of a job, which has a step more than the one that its callers still hold."""

from celery import Celery

from batch_celery import Batch, Flow
from tests.flows.scripted import step

app = Celery("release", set_as_current=False)
batch = Batch(app)
batch.job("job", Flow(step("load"), step("verify"), step("post")))
