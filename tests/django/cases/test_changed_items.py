"""A call's change to a loaded instance is saved or refused, and never lost."""

import pytest

from batch_celery import ForEach
from batch_celery.django import ModelWriter, QuerySetReader
from tests.django.cases.test_step_transaction import completes, fails
from tests.django.project.billing.models import Customer, Invoice, Subscription


@pytest.fixture(autouse=True)
def subscription(database_url):
    return Subscription.objects.create(customer=Customer.objects.create(name="Ada"))


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_change_to_the_item_is_refused(batch, concurrency):
    def bill(subscription, ctx):
        subscription.times_billed += 1

    step = ForEach("step", QuerySetReader(Subscription), bill, concurrency=concurrency)
    fails(batch, step, "changed Subscription.times_billed, which would not be saved")


def test_a_change_to_a_related_instance_is_refused_with_any_reader(batch):
    def bill(subscription, ctx):
        subscription.customer.name = "billed"
        return {"subscription_id": subscription.pk}

    step = ForEach("step", lambda ctx: Subscription.objects.all(), bill, resume="count", writer=ModelWriter(Invoice))
    fails(batch, step, "writer=ModelWriter(Customer, update=True)")
    assert not Invoice.objects.exists()


def test_a_refresh_or_a_save_leaves_nothing_to_refuse(batch):
    def bill(subscription, ctx):
        Subscription.objects.update(cents=5)
        subscription.refresh_from_db()
        subscription.customer.name = "billed"
        subscription.customer.save()
        return {"id": subscription.pk, "times_billed": 1}

    completes(batch, ForEach("step", QuerySetReader(Subscription), bill, writer=ModelWriter(Subscription, update=True)))
    assert Subscription.objects.values_list("cents", "times_billed", "customer__name").get() == (5, 1, "billed")
