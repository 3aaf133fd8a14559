"""Django's ORM in the step's transaction: commits, savepoints, skips, retries and on_commit."""

import contextlib

import pytest
import sqlalchemy as sa
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.db.models import F

from batch_celery import Chunk, Retry, Skip, Tasklet
from tests.django.project.billing.models import Customer, Invoice, Subscription


def run(batch, step, **options):
    return batch.job("job", step, **options).run()


def completes(batch, step, **options):
    execution = run(batch, step, **options)
    assert execution.status == "COMPLETED", execution.error.traceback
    return execution


def fails(batch, step, message):
    execution = run(batch, step)
    assert execution.status == "FAILED"
    assert message in execution.error.message, execution.error.traceback
    return execution


def numbers(writer, count=6, size=3, **options):
    return Chunk("step", reader=lambda ctx: range(count), writer=writer, size=size, resume="count", **options)


def add(name, **fields):
    return Customer.objects.create(name=str(name), **fields)


def names():
    return list(Customer.objects.order_by("name").values_list("name", flat=True))


def nothing(items, ctx):
    pass


def test_a_failed_chunk_leaves_nothing_and_the_restart_writes_each_row_once(batch):
    broken = {4}

    def write(items, ctx):
        for item in items:
            add(item)
            assert item not in broken

    job = batch.job("job", numbers(write))
    assert (job.run().status, names()) == ("FAILED", ["0", "1", "2"])
    broken.clear()
    assert (job.run().status, names()) == ("COMPLETED", list("012345"))
    assert not connection.in_atomic_block


@pytest.mark.parametrize("where", ["processor", "writer"])
def test_skips_and_retries_undo_writes_and_callbacks(batch, where):
    flaky, called = {0, 3}, []

    def work(item):
        transaction.on_commit(lambda: called.append((item, Customer.objects.filter(name=str(item)).count())))
        add(item)
        if item in flaky:
            flaky.remove(item)
            raise TimeoutError
        if item in (0, 4):
            raise ValueError
        return item

    policies = {"skip": Skip(ValueError, limit=5), "retry": Retry(TimeoutError)}
    if where == "processor":
        completes(batch, numbers(nothing, processor=work, **policies))
    else:
        completes(batch, numbers(lambda items, ctx: list(map(work, items)), **policies))
    assert names() == list("1235")
    assert called == [(1, 1), (2, 1), (3, 1), (5, 1)]


def test_an_item_that_is_skipped_at_the_write_loses_what_its_processor_did(batch):
    called = []

    def process(item):
        add(item)
        transaction.on_commit(lambda: called.append(item))
        return item

    def write(items, ctx):
        for item in items:
            add(f"w{item}", email=str(item % 2))

    completes(batch, numbers(write, count=3, processor=process, skip=Skip(IntegrityError, limit=5)))
    assert (names(), called) == (["0", "1", "w0", "w1"], [0, 1])


def test_a_callback_without_sql_survives_the_skip_of_a_later_item(batch):
    called = []

    def process(item):
        transaction.on_commit(lambda: called.append(item))
        if item == 1:
            add(item)
            raise ValueError
        return item

    completes(batch, numbers(nothing, count=3, processor=process, skip=Skip(ValueError, limit=1)))
    assert (names(), called) == ([], [0, 2])


def test_a_failing_callback_costs_neither_the_chunk_nor_the_other_callbacks(batch, caplog):
    def write(items, ctx):
        add(items[0])
        transaction.on_commit(lambda: 1 / 0)
        transaction.on_commit(lambda: add(f"after {items[0]}"))

    completes(batch, numbers(write))
    assert names() == ["0", "3", "after 0", "after 3"]
    assert caplog.text.count("its on_commit callback") == 2


def test_atomic_is_a_savepoint_and_both_libraries_see_the_same_rows(batch):
    called = []

    def work(ctx):
        first = add("first", email="taken")
        with pytest.raises(IntegrityError), transaction.atomic():
            add("undone")
            transaction.on_commit(lambda: called.append("undone"))
            add("twin", email="taken")
        with ctx.connection.begin_nested() as savepoint:
            add("undone too")
            transaction.on_commit(lambda: called.append("undone too"))
            savepoint.rollback()
        with transaction.atomic(savepoint=False):
            transaction.on_commit(lambda: called.append("kept"))
        ctx.connection.execute(sa.text("UPDATE billing_customer SET name = 'second'"))
        connection.close()
        assert Customer.objects.select_for_update().get(pk=first.pk).name == "second"
        assert not called

    completes(batch, Tasklet("step", work))
    assert (names(), called) == (["second"], ["kept"])


def catch_without_atomic():
    with contextlib.suppress(IntegrityError):
        add("twin", email="taken")


def durable():
    with transaction.atomic(durable=True):
        pass


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (catch_without_atomic, "with transaction.atomic():"),
        (lambda: transaction.set_rollback(True), "set_rollback"),
        (durable, "durable=True"),
        (transaction.commit, "transactional=False"),
        (lambda: connection.cursor().execute("COMMIT"), "ends the transaction"),
    ],
    ids=["caught", "set_rollback", "durable", "commit", "sql"],
)
def test_what_would_split_the_transaction_fails_the_step_even_if_it_is_caught(batch, action, message):
    def work(ctx):
        add("first", email="taken")
        with contextlib.suppress(Exception):
            action()

    fails(batch, Tasklet("step", work), message)
    assert names() == []


def test_a_retry_gets_instances_as_they_were(batch):
    Subscription.objects.create(customer=add("old"))
    cached, flaky = Customer(name="cached"), [1, 2]

    def process(subscription):
        assert (cached.pk, cached._state.adding, subscription.customer.name) == (None, True, "old")
        cached.save()
        subscription.times_billed += 1
        subscription.customer = cached
        subscription.save()
        if flaky:
            raise TimeoutError(flaky.pop())

    subscriptions = Subscription.objects.select_related("customer").prefetch_related("tags", "invoices")
    options = {"processor": process, "writer": nothing, "retry": Retry(TimeoutError), "resume": "count"}
    completes(batch, Chunk("step", reader=lambda ctx: list(subscriptions), **options))
    assert list(Subscription.objects.values_list("times_billed", "customer__name")) == [(1, "cached")]


@pytest.mark.parametrize("where", ["processor", "writer"])
def test_skip_finds_the_row_that_breaks_a_deferred_foreign_key(batch, where):
    key = Subscription.objects.create().pk

    def bill(item):
        return Invoice.objects.create(subscription_id=key + (item == 1), cents=item)

    parts = {"processor": bill} if where == "processor" else {}
    writer = nothing if parts else lambda items, ctx: list(map(bill, items))
    completes(batch, numbers(writer, skip=Skip(IntegrityError, limit=1), **parts))
    assert sorted(Invoice.objects.values_list("cents", flat=True)) == [0, 2, 3, 4, 5]


def test_an_iterator_outlasts_commits_rollbacks_and_writes_to_its_table(batch):
    Subscription.objects.bulk_create(Subscription(cents=number) for number in range(9))

    def read(ctx):
        with transaction.atomic():
            yield from Subscription.objects.order_by("cents").iterator(chunk_size=2)

    def write(items, ctx):
        for item in items:
            Subscription.objects.filter(pk=item.pk).update(times_billed=F("times_billed") + 1)
            Subscription.objects.create(cents=100)
            if item.cents == 0:
                raise ValueError

    completes(batch, Chunk("step", reader=read, writer=write, size=2, resume="count", skip=Skip(ValueError, limit=1)))
    billed = Subscription.objects.order_by("cents").values_list("times_billed", flat=True)
    assert list(billed) == [0] + [1] * 8 + [0] * 8


def test_a_read_begins_no_transaction(batch, db, settings_debug):
    def work(ctx):
        assert not Customer.objects.filter(name="UPDATE").exists()
        with db.begin() as other:  # On SQLite, this needs the write lock.
            other.execute(sa.text("INSERT INTO billing_customer (name) VALUES ('other')"))
        assert names() == ["other"]

    completes(batch, Tasklet("step", work))


@pytest.fixture
def settings_debug(database_url):
    """Django then asks the driver connection to format each query for its log."""
    connection.force_debug_cursor = True


def test_a_tasklet_that_is_not_transactional_keeps_djangos_own_ways(batch):
    def work(ctx):
        with transaction.atomic(durable=True):
            add("kept")
        raise ValueError("late")

    fails(batch, Tasklet("step", work, transactional=False), "late")
    assert names() == ["kept"]


def test_faulty_sql_is_never_skipped(batch):
    def write(items, ctx):
        connection.cursor().execute("SELECT * FROM missing")

    execution = fails(batch, numbers(write, skip=Skip(DatabaseError, limit=100)), "missing")
    assert execution.counts.write_skips == 0
