"""QuerySetReader gives what iterating over the queryset gives."""

import csv
import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest
from django.db import connection
from django.db.models import Count, Exists, F, Max, OuterRef, Subquery, Sum, Window
from django.db.models.functions import Lower, Rank
from django.test import override_settings
from django.test.utils import CaptureQueriesContext

from batch_celery import Chunk
from batch_celery.django import ModelWriter, QuerySetReader
from batch_celery.items import CsvWriter, row_count
from tests.django.cases.items.item_jobs import column, errors_of, job_of, one_database, read, refusal, run, vendor
from tests.django.project.billing.models import Category, Company, Country, Product, Seat, Ticket


@pytest.fixture
def products(database_url):
    choose = random.Random(1).choice
    categories = [Category.objects.create(name=name) for name in ("b", "a", "c", "a")]
    # Berlin's clocks repeat the hour that follows.
    night = datetime(2026, 10, 25, 0, 0, tzinfo=UTC)
    Product.objects.bulk_create(
        Product(
            sku=f"{choose('aAbB')}{number}",
            category=choose([None, *categories]),
            price=choose([None, Decimal("0.10"), Decimal("1.15"), Decimal(20)]),
            stock=choose([1, 2, 3]),
            weight=choose([None, 0.1, 1 / 3]),
            is_active=choose([True, False]),
            released=choose([None, date(2026, 1, 1), date(2026, 2, 1)]),
            sold_at=night + timedelta(minutes=choose([10, 50, 70, 110]), microseconds=choose([0, 5])),
            opens=choose([None, time(9), time(9, 0, 0, 5)]),
            keeps=choose([None, timedelta(1), timedelta(microseconds=5)]),
            token=choose([None, uuid.UUID(int=1), uuid.UUID(int=2**127)]),
            notes=choose(["x", "y"]),
        )
        for number in range(23)
    )
    return Product.objects.all()


def test_rows_come_in_the_querysets_order(batch, products):
    orders = [
        ["-price", "weight", "released"],
        ["-sold_at", "-opens"],
        ["is_active", "keeps", "-token"],
        [F("price").asc(nulls_first=True), F("released").asc(nulls_last=True)],
        [F("price").desc(nulls_first=True), F("released").desc(nulls_last=True)],
        ["category", "sold_at__date", "notes"],
        [Lower("sku").desc()],
        [F("price") * F("stock"), "-pk"],
    ]
    for order in orders:
        assert read(batch, products.order_by(*order)) == list(products.order_by(*order, "pk")), order
    assert read(batch, products.order_by("stock").reverse()) == list(products.order_by("-stock", "pk"))
    assert read(batch, Category) == list(Category.objects.order_by("pk"))
    assert read(batch, Category.objects.reverse()) == list(Category.objects.order_by("name", "pk"))


def test_items_have_the_querysets_shape(batch, products):
    doubled = products.annotate(twice=F("stock") * 2).order_by("-twice", "pk")
    dearest = Product.objects.filter(category=OuterRef("pk")).order_by("-stock").values("stock")[:1]
    categories = Category.objects.annotate(top=Subquery(dearest), has=Exists(dearest))
    for rows in [
        doubled.values(),
        doubled.values("twice", "category__name"),
        doubled.values_list("stock", flat=True),
        doubled.values_list("twice", "sku"),
        categories.order_by("has", "top", "pk").values("name", "top"),
        Category.objects.annotate(n=Count("products")).order_by("-n", "pk").values("name", "n"),
        products.values("category", "is_active")
        .annotate(total=Sum("stock"))
        .order_by("-total", "category", "is_active"),
        products.values_list("price", "released").distinct().order_by("price", "-released"),
    ]:
        assert read(batch, rows) == list(rows), rows.query
    named = doubled.values_list("sku", "twice", named=True)
    assert [row._asdict() for row in read(batch, named)] == [row._asdict() for row in named]


def test_groups_stay_whole_wherever_a_page_or_a_partition_ends(batch, products):
    groups = products.values("category", "released").annotate(total=Sum("stock"), dearest=Max("price"))
    for order in [("total", "category", "-released"), ("-category", "dearest", "released")]:
        rows = groups.order_by(*order)
        assert read(batch, rows, page_size=1) == read(batch, rows, grid_size=4) == list(rows), order


def test_related_rows_stay_loaded_and_deferred_fields_stay_out(batch, products):
    slim = products.select_related("category").only("sku", "category__name").order_by("stock", "pk")
    full = Category.objects.prefetch_related("products").annotate(most=Max("products__stock")).order_by("pk")
    found, categories = read(batch, slim), read(batch, full)

    with CaptureQueriesContext(connection) as queries:
        names = [each.category and each.category.name for each in found]
        sizes = [(len(each.products.all()), each.most) for each in categories]
    assert not queries
    assert names == [each.category and each.category.name for each in slim]
    assert sizes == [(each.products.count(), each.most) for each in full]
    assert vars(found[0]).keys() == vars(slim[0]).keys()


def test_a_row_that_a_filters_join_repeats_is_read_once(batch, products):
    rows = Category.objects.filter(products__stock__gte=1)
    assert rows.count() > 4
    assert read(batch, rows) == read(batch, rows.distinct()) == list(Category.objects.order_by("pk"))


def test_other_kinds_of_primary_key(batch):
    Ticket.objects.bulk_create(Ticket() for _ in range(10))
    Country.objects.bulk_create(Country(code=code) for code in ("a", "B", "é", "Z", "b b", "", "10", "9"))
    Seat.objects.bulk_create(Seat(line=line, number=number) for line in "ba" for number in range(5))
    for number in range(5):
        Company.objects.create(name=str(-number))

    for model in (Ticket, Country, Seat, Company):
        assert read(batch, model.objects, grid_size=2) == list(model.objects.order_by("pk"))
    assert read(batch, Seat.objects.order_by("-pk")) == list(Seat.objects.order_by("-line", "-number"))
    assert read(batch, Company.objects.order_by("name")) == list(Company.objects.order_by("name"))


def test_partitions_keep_equal_values_together(batch, products):
    rows, shares = products.order_by("-price"), {}

    def collect(items, ctx):
        shares.setdefault(ctx.partition_name, []).extend(items)

    run(batch, QuerySetReader(rows, page_size=2), collect, grid_size=3)

    assert len(shares) > 1
    assert [each for name in sorted(shares) for each in shares[name]] == list(rows.order_by("-price", "pk"))
    assert sum(len({each.price for each in share}) for share in shares.values()) == 4
    assert read(batch, products.none(), grid_size=3) == read(batch, products.filter(stock=0)) == []


@one_database
def test_a_queryset_that_cannot_be_paged_is_refused(batch, products):
    for rows, text in [
        (products[:5], "Remove the slice"),
        (products.union(products), "union()"),
        (products.order_by("?"), "would differ from page to page"),
        (products.order_by("details__rank"), "Cast()"),
        (products.annotate(rank=Window(Rank(), order_by="stock")), "window function 'rank'"),
        (Category.objects.order_by("products__stock"), "Read Product instead"),
        (Category.objects.values("name", "products__sku"), "Read Product instead"),
        (Product.objects.raw("SELECT 1"), "not a RawQuerySet"),
    ]:
        assert text in refusal(batch, QuerySetReader(rows), lambda items, ctx: None)
    halves = lambda ctx, size: {"a": {}, "b": {}}  # noqa: E731
    assert "all of the rows" in refusal(batch, QuerySetReader(Product), lambda items, ctx: None, partitioner=halves)


def test_long_texts_are_paged_or_refused(batch, products):
    for each in products:
        products.filter(pk=each.pk).update(notes="x" * 2000 + str(-each.pk))
    rows = products.order_by("notes")
    if vendor() == "mysql":
        assert "max_sort_length" in refusal(batch, QuerySetReader(rows), lambda items, ctx: None)
    else:
        assert read(batch, rows) == list(rows)


@pytest.mark.parametrize(("count_after", "progress"), [(3600, None), (0, 5 / 23)])
def test_only_a_step_that_has_run_for_a_while_counts_its_rows(batch, products, monkeypatch, count_after, progress):
    monkeypatch.setattr(row_count, "COUNT_AFTER", count_after)
    monkeypatch.setattr(row_count, "_QUICK_SLICE", 3600)

    def write(items, ctx):
        ctx.state["chunks"] = ctx.state.get("chunks", 0) + 1
        if ctx.state["chunks"] == 2:
            raise RuntimeError

    job = job_of(batch, QuerySetReader(products.order_by("-stock"), page_size=1), write, size=5)
    assert job.run().steps["step"].progress == pytest.approx(progress)


@one_database
def test_a_restart_reports_progress_and_refuses_another_order(batch, products):
    order, seen = ["stock"], []

    def write(items, ctx):
        if len(seen) == 10 and ctx.execution_id == 1:
            raise RuntimeError
        seen.extend(items)

    job = job_of(batch, QuerySetReader(lambda ctx: products.order_by(*order)), write, size=5)
    assert job.run().steps["step"].progress == pytest.approx(10 / 23)
    order[0] = "-stock"
    assert "its key is now ['billing_product.stock desc', 'billing_product.id']" in errors_of(job.run())
    order[0] = "stock"
    assert job.run().status == "COMPLETED"
    assert seen == list(products.order_by("stock", "pk"))


@one_database
def test_a_related_manager_is_exported_to_a_file(batch, products, tmp_path):
    category = Category.objects.first()
    run(batch, QuerySetReader(category.products), CsvWriter(tmp_path / "out.csv"))
    with (tmp_path / "out.csv").open() as file:
        assert [row["sku"] for row in csv.DictReader(file)] == [each.sku for each in category.products.order_by("pk")]


@one_database
def test_debug_keeps_no_statements_and_none_has_an_offset(batch, products):
    logs = []

    def restock(product):
        logs.append([each["sql"] for each in connection.queries_log])
        product.stock += 1
        return product

    with override_settings(DEBUG=True):
        step = Chunk(
            "step", reader=QuerySetReader(Product, page_size=2), processor=restock, writer=ModelWriter(Product), size=1
        )
        before = column(Product, "stock")
        batch.job("debug", step).run()

    assert column(Product, "stock") == [each + 1 for each in before]
    assert 0 < max(map(len, logs[1:])) <= 2
    assert not any("OFFSET" in each for log in logs for each in log)
