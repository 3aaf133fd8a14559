"""Django's ORM in the calls of a ForEach."""

import threading

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.db.models import F

from batch_celery import ForEach
from batch_celery.django import ModelWriter, QuerySetReader
from tests.django.cases.test_step_transaction import completes, fails
from tests.django.project.billing.models import Customer, Invoice, Subscription, Tag


@pytest.fixture
def subscriptions(database_url):
    customer = Customer.objects.create(name="Ada")
    return [Subscription.objects.create(customer=customer, cents=cents).pk for cents in range(6)]


def test_calls_side_by_side_read_on_connections_that_are_closed_afterwards(batch, subscriptions):
    used, threads = [], set()

    def charge(subscription, ctx):
        status = subscription.customer.name
        used.append(connection.cursor().db)
        threads.add(threading.current_thread())
        return Invoice(subscription=subscription, status=status)

    step = ForEach("step", QuerySetReader(Subscription), charge, concurrency=3, writer=ModelWriter(Invoice))
    completes(batch, step)

    written = Invoice.objects.order_by("pk").values_list("subscription_id", "status")
    assert list(written) == [(each, "Ada") for each in subscriptions]
    for thread in threads:
        thread.join(30)
    assert {each.connection for each in used} == {None}


def test_a_step_runs_where_gevent_has_replaced_the_thread_class(batch, subscriptions, monkeypatch):
    monkeypatch.setattr(threading, "Thread", type("Thread", (threading.Thread,), {}))
    completes(batch, ForEach("step", QuerySetReader(Subscription), lambda each, ctx: None))


def test_one_call_at_a_time_saves_as_a_plain_loop_would(batch, subscriptions):
    def rename(subscription, ctx):
        subscription.customer.name += "!"
        subscription.customer.save()

    completes(batch, ForEach("step", QuerySetReader(Subscription.objects.select_related("customer")), rename))
    assert Customer.objects.get().name == "Ada!!!!!!"


def test_a_row_that_the_writer_moves_ahead_is_called_once(batch, subscriptions):
    called = []
    Subscription.objects.filter(pk=subscriptions[-1]).update(cents=100)

    def write(ids, ctx):
        Subscription.objects.filter(pk__in=ids).update(cents=F("cents") + 10)

    reader = QuerySetReader(Subscription.objects.order_by("cents"), page_size=1)
    call = lambda each, ctx: called.append(each.pk) or each.pk  # noqa: E731
    completes(batch, ForEach("step", reader, call, concurrency=2, size=1, writer=write))
    assert sorted(called) == subscriptions


@pytest.mark.parametrize("is_async", [False, True])
def test_a_write_beside_the_transaction_is_refused_even_during_a_commit(batch, is_async):
    is_committing, has_tried = threading.Event(), threading.Event()

    def save(number, ctx):
        if number:
            is_committing.wait(30)
            try:
                Tag.objects.create(name="early")
            finally:
                has_tried.set()
        return number

    def write(numbers, ctx):
        transaction.on_commit(lambda: is_committing.set() or has_tried.wait(30))

    fn = sync_to_async(save, thread_sensitive=False) if is_async else save
    step = ForEach("step", lambda ctx: [0, 1], fn, resume="count", concurrency=2, size=1, writer=write)
    fails(batch, step, "save it in the step's writer")
    assert not Tag.objects.exists()
