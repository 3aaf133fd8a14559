"""What the workers run: a job for each of their flow cases."""

from contextlib import suppress

from celery import Celery

from batch_celery import Batch, DefinitionError
from tests.conformance import flow_harness, recorded

app = Celery("conformance", set_as_current=False)
batch = Batch(app)
for case in recorded.for_workers(recorded.load("flow_cases.jsonl")):
    with suppress(DefinitionError):  # That case's own test reports it, and the others still run.
        flow_harness.define(batch, case["name"], case["job"])
