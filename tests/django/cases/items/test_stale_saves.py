"""The user's own save() loses no change that another item of the chunk has saved."""

import pytest
from django.db import transaction
from django.db.models import F, signals

from batch_celery.django import ModelWriter, QuerySetReader
from tests.django.cases.items.item_jobs import column, in_another_session, one_database, run
from tests.django.project.billing.models import Category, Invoice, Product, Subscription


@pytest.fixture
def products(database_url):
    categories = [Category.objects.create(name=name) for name in "ab"]
    Product.objects.bulk_create(Product(sku=str(n), category=categories[n % 2]) for n in range(8))
    return QuerySetReader(Product.objects.select_related("category"))


@one_database
def test_a_signal_adds_to_a_parent_that_the_processor_has_loaded(batch):
    subscription = Subscription.objects.create()

    def count(instance, **rest):
        instance.subscription.times_billed += 1
        instance.subscription.save()

    def process(number):
        return Invoice(subscription=Subscription.objects.get(pk=subscription.pk))

    signals.post_save.connect(count, Invoice)
    try:
        run(batch, [1, 2, 3], ModelWriter(Invoice), processor=process)
    finally:
        signals.post_save.disconnect(count, Invoice)
    assert (column(Subscription, "times_billed"), Invoice.objects.count()) == ([3], 3)


@one_database
def test_a_writer_adds_to_a_selected_parent(batch, products):
    def write(items, ctx):
        for product in items:
            product.category.points += 1
            product.category.save()

    run(batch, products, write, size=5)
    assert column(Category, "points") == [4, 4]


def test_a_partition_keeps_what_another_has_added(batch, products):
    others = [lambda: Category.objects.update(points=F("points") + 10)]

    def process(product):
        if others:
            in_another_session(others.pop())
        product.category.points += 1
        product.category.save()
        product.stock += 1
        return product

    run(batch, products, ModelWriter(Product), processor=process, grid_size=2)
    assert (column(Category, "points"), column(Product, "stock")) == ([14, 14], [6] * 8)


@one_database
def test_saves_that_lose_nothing_are_not_repeated(batch, products):
    seen = []

    def process(product):
        seen.append(product.sku)
        product.category.refresh_from_db()
        product.category.points += 1
        product.category.save()
        transaction.on_commit(lambda: product.category.save(update_fields=["name"]))

    def in_sql(product):
        seen.append(product.sku)
        product.category.points = F("points") + 1
        product.category.save()

    for each in (process, in_sql):
        run(batch, products, lambda items, ctx: None, processor=each)
    assert (column(Category, "points"), seen) == ([8, 8], list("01234567") * 2)
