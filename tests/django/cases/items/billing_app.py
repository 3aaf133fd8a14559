"""A billing job that raises the field by which it reads, for a worker."""

from datetime import timedelta

import django

from batch_celery import Chunk, Partitioned
from batch_celery.django import ModelWriter, QuerySetReader
from tests.django.project.celery import app, batch  # noqa: F401

django.setup()

from tests.django.project.billing.models import Invoice, Subscription  # noqa: E402


def advance(subscription):
    subscription.next_bill += timedelta(30)
    subscription.times_billed += 1
    return Invoice(subscription_id=subscription.pk)


def define(batch):
    reader = QuerySetReader(Subscription.objects.order_by("next_bill"), page_size=7)
    step = Chunk("bill", reader=reader, processor=advance, writer=ModelWriter(Invoice), size=10)
    return batch.job("moving", Partitioned(step, grid_size=4))


define(batch)
