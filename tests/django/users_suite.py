"""A user's tests under pytest-django. test_new_project.py copies this file into a project, and runs it there."""

import pytest
from customers.models import Customer
from customers.more_jobs import adding, elsewhere, touching

from batch_celery.errors import InvalidAction


@pytest.mark.django_db
def test_a_worker_has_only_test_databases_and_sends_no_email(batch_worker):
    assert adding.launch().wait(60).status == "COMPLETED"
    assert "locmem" in Customer.objects.get().email
    for job in (touching, elsewhere):
        assert "no test database for DATABASES['other']" in job.launch().wait(60).error.message


def test_the_next_sandbox_starts_empty(batch_sandbox):
    assert (batch_sandbox.batch.executions(), batch_sandbox.batch.nodes(), Customer.objects.count()) == ([], [], 0)


@pytest.mark.parametrize("again", [False, True])
def test_run_needs_no_sandbox(transactional_db, again):
    assert adding.run().status == "COMPLETED"
    assert Customer.objects.count() == 1


def test_run_says_what_a_rolled_back_test_needs(db):
    with pytest.raises(InvalidAction, match="TransactionTestCase"):
        adding.run()


def test_a_launch_is_rolled_back_with_the_test(db):
    assert adding.launch().status == "STARTING"
