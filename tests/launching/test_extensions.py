"""What an extension hears, and in which state."""

from contextlib import closing

import pytest
from celery import Celery

from batch_celery import Tasklet
from batch_celery.api.batch import BaseBatch
from batch_celery.engine.extensions import Extension


class Diary(Extension):
    def __init__(self):
        self.heard, self.is_needed = [], False

    def launched(self, execution):
        self.heard.append(f"launched {execution.number} {execution.status}")

    def stopping(self, execution):
        self.heard.append(f"stopping {execution.status}")

    def ended(self, execution, outcome):
        assert execution.status == outcome.status
        self.heard.append(f"ended {outcome.status}")

    def needs(self, tx, instance_id):
        return self.is_needed

    def purged(self, tx, instance_id):
        self.heard.append("purged")


@pytest.fixture
def diary():
    return Diary()


@pytest.fixture
def batch(sqlite_url, diary):
    with Celery("test", broker="batch://", set_as_current=False) as app:
        app.conf.batch_database_url = sqlite_url
        with closing(BaseBatch(app, [diary], participants=[])) as batch:
            yield batch


def test_a_queued_job_that_is_stopped_only_ends_and_is_abandoned_once(batch, diary):
    execution = batch.job("job", Tasklet("step", lambda ctx: None)).launch()
    execution.stop().abandon().abandon()

    assert diary.heard == ["launched 1 STARTING", "ended STOPPED", "ended ABANDONED"]


def test_a_running_job_is_stopping_first_and_its_restart_is_a_launch(batch, diary):
    def step(ctx):
        if len(diary.heard) == 1:
            batch.execution(ctx.execution_id).stop()
            assert ctx.stopping

    job = batch.job("job", Tasklet("step", step))
    job.run()
    job.run()

    first = ["launched 1 STARTING", "stopping STOPPING", "ended STOPPED"]
    assert diary.heard == [*first, "launched 2 STARTING", "ended COMPLETED"]


def test_an_extension_can_hold_a_purge_back(batch, diary):
    batch.job("job", Tasklet("step", lambda ctx: None)).run()

    diary.is_needed = True
    assert (batch.purge(0), diary.heard[-1]) == (0, "ended COMPLETED")
    diary.is_needed = False
    assert (batch.purge(0), diary.heard[-1]) == (1, "purged")
