"""Django's ORM in the calls of a ForEach."""

import threading
from uuid import UUID

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.db.models import F

from batch_celery import ForEach
from batch_celery.django import ModelWriter, QuerySetReader
from tests.django.cases.test_step_transaction import completes, fails
from tests.django.project.billing.models import Customer, Invoice, Subscription, Tag, Ticket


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


def calls_that_wait(ids, called, *, reader_is_ahead):
    """A function, and an event for the writer to set. The first write comes after the last read, or long before."""
    has_written, has_called_last = threading.Event(), threading.Event()

    def call(row, ctx):
        called.append(row.pk)
        if row.pk == ids[-1]:
            has_called_last.set()
        if reader_is_ahead and row.pk == ids[0]:
            assert has_called_last.wait(30)
        elif not reader_is_ahead and row.pk != ids[0]:
            assert has_written.wait(30)
        return row.pk

    return call, has_written


class OwnCheckpoint(QuerySetReader):
    def checkpoint(self):
        return super().checkpoint()


@pytest.mark.parametrize("reader_is_ahead", [False, True])
def test_a_row_that_the_writer_moves_ahead_is_called_once(batch, database_url, reader_is_ahead):
    ids, called, errors = [Subscription.objects.create(cents=cents).pk for cents in [*range(11), 100]], [], [OSError()]
    call, has_written = calls_that_wait(ids, called, reader_is_ahead=reader_is_ahead)

    def write(written, ctx):
        has_written.set()
        if written == [ids[8]] and errors:
            raise errors.pop()
        Subscription.objects.filter(pk__in=written).update(cents=F("cents") + 20)

    reader = QuerySetReader(Subscription.objects.order_by("cents"), page_size=1)
    job = batch.job("job", ForEach("step", reader, call, concurrency=2, size=1, writer=write))

    assert job.run().error.type == "OSError"
    assert job.run().status == "COMPLETED"
    assert sorted(called) == ids
    assert list(Subscription.objects.order_by("pk").values_list("cents", flat=True)) == [*range(20, 31), 120]


def test_a_reader_with_a_checkpoint_of_its_own_waits_for_each_write(batch, subscriptions):
    def write(written, ctx):
        Subscription.objects.filter(pk__in=written).update(cents=F("cents") + 2)

    reader = OwnCheckpoint(Subscription.objects.order_by("cents"), page_size=1)
    completes(batch, ForEach("step", reader, lambda each, ctx: each.pk, concurrency=2, writer=write))
    assert list(Subscription.objects.order_by("pk").values_list("cents", flat=True)) == list(range(2, 8))


def test_a_row_that_the_writer_inserts_behind_the_reader_is_not_read_by_a_restart(batch, database_url):
    ids, called, errors = [Ticket.objects.create(id=UUID(int=n)).pk for n in (10, 20, 30, 40)], [], [OSError()]
    call, _ = calls_that_wait(ids, called, reader_is_ahead=True)

    def write(written, ctx):
        if written == ids[:1]:
            Ticket.objects.create(id=UUID(int=25))
        elif errors:
            raise errors.pop()

    job = batch.job("job", ForEach("step", QuerySetReader(Ticket), call, concurrency=2, size=1, writer=write))

    assert [job.run().status, job.run().status] == ["FAILED", "COMPLETED"]
    assert sorted(called) == ids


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
