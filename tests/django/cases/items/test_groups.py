"""QuerySetReader with `Grouped` and `Partitioned(by=)`."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from batch_celery import Chunk, Partitioned
from batch_celery.django import ModelWriter, QuerySetReader
from batch_celery.items import Grouped
from tests.django.cases.items.item_jobs import column, complete, failing_at, one_database, restart_until_complete, run
from tests.django.project.billing.models import Category, Product


@pytest.fixture
def by_category(database_url):
    keys = [None, *(Category.objects.create(name=name).pk for name in "bac")]
    Product.objects.bulk_create(Product(sku=f"{n:02}", category_id=keys[n % 4]) for n in range(14))
    return {key: [f"{n:02}" for n in range(13, -1, -1) if n % 4 == place] for place, key in enumerate(keys)}


def test_groups_are_whole_through_restarts_and_partitions(batch, by_category):
    def number(group):
        for place, product in enumerate(group):
            product.stock += 10 * place + 100 * len(group)
        return group

    def save(groups, ctx):
        for product in (product for group in groups for product in group):
            product.save()

    reader = Grouped(QuerySetReader(Product.objects.order_by("-sku"), page_size=3), by="category")
    step = Chunk("step", reader=reader, processor=number, writer=failing_at({2}, save), size=1)
    execution = restart_until_complete(batch.job("job", Partitioned(step, grid_size=3)), 1)

    assert len(execution.steps[0].partitions) > 1
    wanted = {sku: 5 + 10 * place + 100 * len(skus) for skus in by_category.values() for place, sku in enumerate(skus)}
    assert dict(column(Product, "sku", "stock")) == wanted


@one_database
@pytest.mark.parametrize("by", ["category", "category_id", lambda product: product.category_id])
def test_the_rows_of_a_key_go_to_one_partition_in_order(batch, by_category, by):
    seen = {}

    def note(products, ctx):
        for product in products:
            seen.setdefault((product.category_id, ctx.partition_name), []).append(product.sku)

    step = Chunk("step", reader=QuerySetReader(Product.objects.order_by("-sku"), page_size=3), writer=note, size=2)
    complete(batch.job("job", Partitioned(step, by=by, grid_size=3)))
    assert sorted(seen.values()) == sorted(by_category.values())
    assert len({partition for _, partition in seen}) > 1


@one_database
@pytest.mark.parametrize("grouped", [False, True])
def test_a_row_that_the_job_gives_another_key_is_read_once(batch, by_category, grouped):
    def move(product):
        product.category_id, product.stock = list(by_category)[-1], product.stock + 1
        return product

    def save(groups, ctx):
        for product in (product for group in groups for product in group):
            move(product).save()

    step = Chunk("step", reader=QuerySetReader(Product), processor=move, writer=ModelWriter(Product))
    if grouped:
        step = Chunk("step", reader=Grouped(QuerySetReader(Product), by="category"), writer=save)
    complete(batch.job("job", Partitioned(step, by="category", grid_size=3)))
    assert column(Product, "stock") == [6] * 14


@one_database
def test_a_job_that_changes_what_a_function_takes_for_the_key_is_refused(batch, by_category):
    def restock(product):
        product.stock += 1
        return product

    step = Chunk("step", reader=QuerySetReader(Product), processor=restock, writer=ModelWriter(Product))
    complete(batch.job("keeps", Partitioned(step, by=lambda product: product.sku, grid_size=3)))
    job = batch.job("moves", Partitioned(step, by=lambda product: (product.sku, product.stock), grid_size=3))
    assert "could be read twice" in str(job.run().error)
    assert set(column(Product, "stock")) <= {6, 7}


@one_database
def test_grouping_takes_no_query_for_each_row_and_sees_the_steps_changes(batch, by_category):
    stocks = []

    def note(groups, ctx):
        stocks.extend({row["stock"] for row in group} for group in groups)
        Product.objects.update(stock=len(stocks))

    reader = Grouped(QuerySetReader(Product.objects.values("category", "stock")), by="category")
    with CaptureQueriesContext(connection) as queries:
        run(batch, reader, note, size=1)
    assert stocks == [{5}, {1}, {2}, {3}]
    assert sum('AS "stock"' in query["sql"] for query in queries) in range(1, 10)
