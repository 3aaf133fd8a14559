"""A billing job, written as a user would write it. Only `charge` knows that it is in a test."""

import os
import time
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import django

from batch_celery import Chunk, Partitioned, Retry
from tests.django.project.celery import app, batch

__all__ = ["app"]

django.setup()

from batch_celery.django import QuerySetReader  # noqa: E402
from tests.django.project.billing.models import Invoice, Subscription  # noqa: E402


@dataclass
class Day:
    day: date


def charge(subscription, ctx):
    """Times out once, or waits, if the test has left a file with that order."""
    folder = Path(os.environ["BILLING_ORDERS"])
    if (failure := folder / f"fail-{subscription.pk}").exists():
        failure.unlink()
        raise TimeoutError("The bank did not answer.")
    if (hold := folder / f"hold-{subscription.pk}").exists():
        hold.rename(folder / "holding")
        while (folder / "holding").exists() and not ctx.stopping:
            time.sleep(0.01)


def invoice(subscriptions, ctx):
    for subscription in subscriptions:
        Invoice.objects.create(subscription=subscription, cents=subscription.cents)
        subscription.next_bill += timedelta(days=30)
        subscription.times_billed += 1
        subscription.save()
        charge(subscription, ctx)


def define(batch):
    due = QuerySetReader(lambda ctx: Subscription.objects.filter(next_bill=ctx.params.day))
    step = Chunk("bill", reader=due, writer=invoice, retry=Retry(TimeoutError), transferable=True)
    return batch.job("billing", Partitioned(step, grid_size=4), params=Day)


define(batch)
