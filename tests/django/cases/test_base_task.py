"""An app whose base Task class wraps every task in a transaction."""

import pytest
import sqlalchemy as sa
from celery import Task
from django.db import connection, transaction

from batch_celery import Chunk, Tasklet
from tests.django.project.billing.models import Customer, Tag


class AtomicTask(Task):
    @transaction.atomic
    def __call__(self, *args, **kwargs):
        Tag.objects.create(name="before")  # On SQLite this takes the one write lock.
        with transaction.atomic():
            return self.run(*args, **kwargs)


@pytest.fixture
def atomic_batch(batch):
    batch.app.Task = AtomicTask
    return batch


def test_its_rollback_does_not_undo_the_chunks_that_have_committed(atomic_batch):
    broken = {4}

    def write(numbers, ctx):
        for number in numbers:
            Customer.objects.create(name=str(number))
            assert number not in broken

    job = atomic_batch.job("job", Chunk("add", reader=lambda ctx: range(6), writer=write, size=3, resume="count"))

    assert (job.run().error.type, Customer.objects.count()) == ("AssertionError", 3)
    broken.clear()
    assert job.run().status == "COMPLETED"
    assert sorted(Customer.objects.values_list("name", flat=True)) == list("012345")
    assert not connection.in_atomic_block


def test_a_step_with_no_transaction_still_commits_each_write_at_once(atomic_batch, db):
    def write(ctx):
        Customer.objects.create(name="a")
        with db.connect() as other:
            ctx.job_state["seen"] = other.scalar(sa.text("SELECT count(*) FROM billing_customer"))

    assert atomic_batch.job("job", Tasklet("add", write, transactional=False)).run().job_state == {"seen": 1}


def test_a_tick_launches_although_the_repository_is_in_another_database(database_url, make_batch, tmp_path):
    batch = make_batch(batch_database_url=f"sqlite:///{tmp_path / 'jobs.sqlite3'}")
    batch.app.Task = AtomicTask

    execution_id = batch.job("job", Tasklet("work", lambda ctx: None)).s().delay().get()

    assert batch.execution(execution_id).status == "STARTING"
