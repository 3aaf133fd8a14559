"""A billing job whose first owner stops for good in the middle of a chunk."""

import threading
from pathlib import Path

import django
from django.db import transaction

from batch_celery import Chunk, Retry, Skip
from tests.django.project.celery import app, batch  # noqa: F401

django.setup()

from tests.django.project.billing.models import Invoice, Subscription  # noqa: E402

flaky = {3, 12}


def note(ctx, line):
    with Path(ctx.params.log).open("a") as file:
        print(line, file=file)


def bill(subscriptions, ctx):
    for each in subscriptions:
        each.times_billed += 1
        each.save()
        Invoice.objects.create(subscription=each, cents=each.cents)
        transaction.on_commit(lambda cents=each.cents: note(ctx, cents))
        if each.cents in flaky:
            flaky.remove(each.cents)
            raise TimeoutError
        if each.cents == 18:
            raise ValueError
        if each.cents == 13 and ctx.attempt == 1:
            note(ctx, "stuck")
            threading.Event().wait()


def subscriptions(ctx):
    return Subscription.objects.order_by("pk").iterator()


policies = {"retry": Retry(TimeoutError), "skip": Skip(ValueError, limit=1)}
step = Chunk("bill", reader=subscriptions, writer=bill, size=5, resume="count", transferable=True, **policies)
batch.job("dying", step)
