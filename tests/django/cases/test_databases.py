"""DATABASES entries as URLs."""

from batch_celery import Tasklet
from tests.django.project.billing.models import Customer


def names(ctx):
    ctx.job_state["names"] = ctx.connection.exec_driver_sql("SELECT name FROM billing_customer").scalars().all()


def test_the_repository_is_the_default_database(batch):
    Customer.objects.create(name="Ada")
    assert batch.job("names", Tasklet("names", names)).run().job_state == {"names": ["Ada"]}
