"""A call's change to a loaded instance is saved or refused, and never lost."""

from datetime import date

import pytest
from django.db.models import F

from batch_celery import ForEach
from batch_celery.django import ModelWriter, QuerySetReader
from tests.django.cases.test_step_transaction import completes, fails
from tests.django.project.billing.models import Customer, Invoice, Subscription


@pytest.fixture(autouse=True)
def subscription(database_url):
    return Subscription.objects.create(customer=Customer.objects.create(name="Ada"))


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("reader", [QuerySetReader(Subscription), lambda ctx: Subscription.objects.all()])
def test_a_change_to_the_item_is_refused(batch, concurrency, reader):
    def bill(subscription, ctx):
        subscription.times_billed += 1

    step = ForEach("step", reader, bill, concurrency=concurrency, resume="count" if callable(reader) else None)
    fails(batch, step, "changed Subscription.times_billed, which would not be saved")


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_returned_item_has_its_changes_saved_through_a_restart(batch, subscription, concurrency):
    second, called = Subscription.objects.create(), []

    def bill(each, ctx):
        called.append(each.pk)
        if each == second and called.count(second.pk) == 1:
            raise OSError("down")
        each.times_billed += 1
        each.next_bill = date(2027, 1, 31)
        return [each, Invoice(subscription=each)]

    reader, writer = QuerySetReader(Subscription), ModelWriter(Subscription)
    job = batch.job("billing", ForEach("step", reader, bill, concurrency=concurrency, size=5, writer=writer))
    assert job.run().error.type == "OSError"
    Subscription.objects.update(cents=7)

    assert job.run().status == "COMPLETED"
    assert (
        list(Subscription.objects.values_list("times_billed", "next_bill", "cents")) == [(1, date(2027, 1, 31), 7)] * 2
    )
    assert (sorted(called), Invoice.objects.count()) == ([subscription.pk, second.pk, second.pk], 2)


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (lambda each: setattr(each.customer, "name", "billed"), "changed Customer.name"),
        (lambda each: setattr(each, "customer", Customer()), "changed Subscription.customer"),
        (lambda each: setattr(each, "cents", F("cents") + 1), "is stored until the writer has it"),
    ],
)
def test_what_a_returned_item_cannot_carry_is_refused(batch, change, refusal):
    bill = lambda each, ctx: change(each) or each  # noqa: E731
    fails(batch, ForEach("step", QuerySetReader(Subscription), bill, writer=ModelWriter(Subscription)), refusal)


def test_a_change_to_a_related_instance_is_refused_with_any_reader(batch):
    def bill(subscription, ctx):
        subscription.customer.name = "billed"
        return {"subscription_id": subscription.pk}

    step = ForEach("step", lambda ctx: Subscription.objects.all(), bill, resume="count", writer=ModelWriter(Invoice))
    fails(batch, step, "writer=ModelWriter(Customer)")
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
