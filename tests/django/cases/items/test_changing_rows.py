"""QuerySetReader reads each row once while the job changes the table."""

import shutil
from datetime import date, timedelta

import pytest
from django.db import connection
from django.db.models import F

from batch_celery import Retry
from batch_celery.django import ModelWriter, QuerySetReader
from batch_celery.items import date_ranges
from tests.django.cases.items import billing_app
from tests.django.cases.items.billing_app import advance
from tests.django.cases.items.item_jobs import (
    column,
    errors_of,
    failing_at,
    job_of,
    one_database,
    read,
    refusal,
    restart_until_complete,
    run,
)
from tests.django.project.billing.models import Category, Country, Invoice, Product, Subscription, Ticket

TODAY = date(2026, 12, 31)
COUNT = 30


@pytest.fixture
def due(database_url):
    """Most are so far behind that they are still due after one bill."""
    Subscription.objects.bulk_create(Subscription(next_bill=TODAY - timedelta(n * 7 % 100)) for n in range(COUNT))
    return Subscription.objects.filter(next_bill__lte=TODAY).order_by("next_bill")


def bill(subscription):
    advance(subscription).save()
    subscription.save()


def assert_billed_once():
    assert column(Subscription, "times_billed") == [1] * COUNT
    assert sorted(column(Invoice, "subscription")) == column(Subscription, "pk")


@pytest.mark.parametrize("grid_size", [None, 3])
def test_billing_raises_the_order_column_and_bills_each_once(batch, due, grid_size):
    processor = failing_at({1, 12, 33}, advance)
    job = job_of(
        batch, QuerySetReader(due, page_size=4), ModelWriter(Invoice), processor=processor, size=5, grid_size=grid_size
    )
    for _ in range(4):
        if (execution := job.run()).status == "COMPLETED":
            break
    assert execution.status == "COMPLETED"
    assert_billed_once()


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_partitions_that_run_side_by_side_move_rows_into_each_other(batch, workers):
    Subscription.objects.bulk_create(Subscription(next_bill=TODAY - timedelta(n * 7 % 100)) for n in range(400))
    workers.start("tests.django.cases.items.billing_app", concurrency=4)

    execution = billing_app.define(batch).launch().wait(60)

    assert execution.status == "COMPLETED", errors_of(execution)
    assert column(Subscription, "times_billed") == [1] * 400
    assert Invoice.objects.count() == 400


def test_a_processor_that_saves_meets_no_row_again_in_its_chunk(batch, due):
    order = []

    def process(subscription):
        order.append(subscription.pk)
        bill(subscription)

    expected = [each.pk for each in due.order_by("next_bill", "pk")]
    run(batch, QuerySetReader(due, page_size=2), lambda items, ctx: None, processor=process)
    assert order == expected
    assert_billed_once()


def test_a_row_that_moves_into_another_date_range_is_not_read_there(batch, due):
    reader = QuerySetReader(lambda ctx: due.filter(next_bill__gte=ctx.partition.start, next_bill__lt=ctx.partition.end))
    months = date_ranges("2026-09-01", "2027-01-01", every="month")
    run(
        batch,
        reader,
        ModelWriter(Invoice),
        processor=failing_at({4}, advance),
        partitioner=months,
        retry=Retry(RuntimeError),
    )
    assert_billed_once()


@one_database
def test_thousands_of_moved_rows_are_remembered_over_a_restart(batch):
    Subscription.objects.bulk_create(Subscription(cents=n) for n in range(2600))

    def write(items, ctx):
        rows = Subscription.objects.filter(pk__in=[each.pk for each in items])
        rows.update(cents=2598, times_billed=F("times_billed") + 1)

    reader = QuerySetReader(Subscription.objects.order_by("cents"))
    restart_until_complete(job_of(batch, reader, failing_at({6}, write), size=450), 1)
    assert set(column(Subscription, "times_billed")) == {1}


def test_rows_that_left_the_filter_are_not_read_and_the_others_are_fresh(batch, due):
    first, second, third, *rest = column(Subscription, "pk")
    seen = []

    def write(items, ctx):
        seen.extend((each.pk, each.cents) for each in items)
        Subscription.objects.filter(pk__in=[second, items[0].pk]).update(next_bill=None)
        Subscription.objects.filter(pk=third).update(cents=1)

    run(batch, QuerySetReader(due.order_by("pk")), write, size=1)
    assert seen == [(first, 1000), (third, 1), *((each, 1000) for each in rest)]


@pytest.mark.parametrize("grid_size", [None, 2])
def test_rows_that_the_job_inserts_are_not_read(batch, due, grid_size):
    def renew(items, ctx):
        Subscription.objects.bulk_create(Subscription(next_bill=each.next_bill + timedelta(1)) for each in items)

    def copy(items, ctx):
        Ticket.objects.create()
        Ticket.objects.bulk_create(Ticket() for _ in items[1:])

    run(batch, QuerySetReader(due, page_size=4), renew, size=5, grid_size=grid_size)
    Ticket.objects.bulk_create(Ticket() for _ in range(COUNT))
    job = job_of(batch, QuerySetReader(Ticket, page_size=4), failing_at({2}, copy), size=5, grid_size=grid_size)
    restart_until_complete(job, 1)
    assert Subscription.objects.count() == Ticket.objects.count() == 2 * COUNT


def test_an_insert_that_is_ignored_hides_no_row(batch):
    Country.objects.bulk_create(Country(code=code) for code in "acz")
    seen = []

    def write(items, ctx):
        seen.extend(each.code for each in items)
        Country.objects.bulk_create([Country(code="b"), Country(code="c")], ignore_conflicts=True)

    run(batch, QuerySetReader(Country, page_size=1), write, size=1)
    assert seen == ["a", "c", "z"]


@one_database
def test_changes_that_the_reader_cannot_follow_are_refused_before_they_commit(batch):
    Country.objects.bulk_create(Country(code=code) for code in "az")
    Product.objects.create(sku="a", category=Category.objects.create())

    def insert(items, ctx):
        connection.cursor().execute("INSERT INTO billing_country VALUES ('b', 0)")

    def rename(items, ctx):
        Country.objects.filter(code="a").update(code="b")

    def reward(items, ctx):
        Category.objects.update(points=1)

    assert "Insert them with create()" in refusal(batch, QuerySetReader(Country), insert)
    assert "changed the primary key" in refusal(batch, QuerySetReader(Country), rename)
    by_points = QuerySetReader(Product.objects.order_by("category__points"))
    assert "changed billing_category.points from 0 to 1" in refusal(batch, by_points, reward)
    assert (column(Country, "code"), column(Category, "points")) == (["a", "z"], [0])


@one_database
def test_a_replica_is_read_and_the_primary_is_written(batch, due, add_alias, tmp_path):
    connection.cursor().execute("VACUUM INTO %s", [str(tmp_path / "replica.db")])
    shutil.copy(tmp_path / "replica.db", tmp_path / "legacy.db")
    add_alias("replica", f"sqlite:///{tmp_path / 'replica.db'}", TEST={"MIRROR": "default"})
    add_alias("legacy", f"sqlite:///{tmp_path / 'legacy.db'}")

    legacy = QuerySetReader(due.using("legacy"))
    assert "database='legacy'" in refusal(batch, legacy, ModelWriter(Invoice), processor=advance)
    run(batch, QuerySetReader(due.using("replica"), page_size=4), ModelWriter(Invoice), processor=advance, size=5)
    assert_billed_once()

    run(batch, legacy, ModelWriter(Invoice), processor=advance, size=5, database="legacy")
    assert read(batch, Subscription.objects.using("legacy").values_list("times_billed", flat=True)) == [1] * COUNT
    assert_billed_once()


@one_database
def test_changes_to_the_fields_of_meta_ordering_lose_no_row(batch):
    keys, seen = [Category.objects.create(name=name).pk for name in "cba"], []

    def write(items, ctx):
        seen.extend(each.pk for each in items)
        Category.objects.filter(pk=keys[-1]).update(name="z")

    run(batch, QuerySetReader(Category.objects.all(), page_size=1), write, size=1)
    assert seen == keys


@pytest.mark.parametrize("how", ["update", "save", "bulk_update"])
def test_moving_a_row_outside_the_chunk_fails_before_it_commits(batch, due, how):
    last = due.last()
    was, last.next_bill = last.next_bill, TODAY - timedelta(500)
    moves = {
        "update": lambda: Subscription.objects.filter(pk=last.pk).update(next_bill=last.next_bill),
        "save": last.save,
        "bulk_update": lambda: Subscription.objects.bulk_update([last], ["next_bill"]),
    }

    assert "not in the open chunk" in refusal(batch, QuerySetReader(due), lambda items, ctx: moves[how](), size=5)
    assert Subscription.objects.get(pk=last.pk).next_bill == was


def test_a_row_outside_the_chunk_may_be_saved_in_place_or_leave_the_filter(batch, due):
    *_, kept, dropped = due.order_by("next_bill", "pk")
    seen = []

    def write(items, ctx):
        seen.extend(each.pk for each in items)
        Subscription.objects.get(pk=kept.pk).save()
        Subscription.objects.filter(pk=dropped.pk).update(next_bill=TODAY + timedelta(1))

    run(batch, QuerySetReader(due), write, size=5)

    assert sorted(seen) == sorted(set(column(Subscription, "pk")) - {dropped.pk})
