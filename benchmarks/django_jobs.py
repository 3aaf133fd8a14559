"""python -m benchmarks.django_jobs URL ROUNDS: the process that `orms.django_models` starts."""

import os
import sys
from contextlib import closing
from functools import partial
from itertools import islice

import django
import sqlalchemy as sa
from celery import Celery
from django.conf import settings
from django.core.management import call_command
from django.db import models

from batch_celery import Batch, Chunk, Skip
from batch_celery.django import ModelWriter, QuerySetReader
from benchmarks.data import expect
from benchmarks.orms import OBJECTS, add_fee, checked, fill_table, run
from benchmarks.races import race, show
from benchmarks.rig import peak_megabytes, report

BATCH_SIZE = 100
LARGE = 300_000


def set_up(url):
    """Returns the model."""
    url = sa.make_url(url)
    database = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
        INSTALLED_APPS=["batch_celery.django"],
    )
    django.setup()
    call_command("migrate", verbosity=0)

    class Payment(models.Model):
        id = models.BigIntegerField(primary_key=True)
        account = models.TextField()
        amount = models.DecimalField(max_digits=12, decimal_places=2)
        day = models.DateField()
        memo = models.TextField()

        class Meta:
            app_label = "bench"
            db_table = "payments"

    return Payment


def bulk_update_loop(model, size=BATCH_SIZE):
    payments = map(add_fee, model.objects.iterator())
    while changed := list(islice(payments, size)):
        model.objects.bulk_update(changed, ["amount", "memo"])


def updates(batch, model, url, rounds):
    step = partial(Chunk, "fees", reader=QuerySetReader(model), processor=add_fee, writer=ModelWriter(model))
    plain, skipping = batch.job("plain", step()), batch.job("skipping", step(skip=Skip(ValueError, limit=10)))
    times = race(
        rounds,
        loop=lambda: checked(url, bulk_update_loop, model),
        plain=lambda: checked(url, run, plain),
        skipping=lambda: checked(url, run, skipping),
    )
    show(times, f"iterator() and bulk_update() over {OBJECTS:,}", "loop")
    show(times, "Ours, QuerySetReader and ModelWriter", "plain", "loop", 1.0)
    show(times, "The same with skip=", "skipping", "loop")


def memory(batch, model, url):
    read = []
    step = Chunk("read", reader=QuerySetReader(model), writer=lambda payments, ctx: read.append(len(payments)))
    job = batch.job("read", step)
    for rows in (OBJECTS, LARGE):
        fill_table(url, rows)
        read.clear()
        run(job)
        expect(sum(read), rows)
        report(f"Peak memory after QuerySetReader has read {rows:,} rows", f"{peak_megabytes(os.getpid()):.0f} MB")


def main(url, rounds):
    model = set_up(url)
    with closing(Batch(Celery("bench", broker="batch://"))) as batch:
        memory(batch, model, url)
        updates(batch, model, url, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
