"""A billing job on real workers, through retries, kill -9 and a deploy. BILLING_ROWS sets its size."""

import os
from datetime import date

import pytest
from django.db import transaction
from django.db.models import Count, Sum

from tests.django.project import billing_job
from tests.django.project.billing.models import Invoice, Subscription
from tests.support.waiting import wait_until

ROWS = int(os.environ.get("BILLING_ROWS", 400))
DAY = date(2027, 1, 1)
PATIENCE = 60 + ROWS / 100


@pytest.mark.timeout(3 * PATIENCE)
def test_each_subscription_gets_one_invoice(batch, workers, tmp_path):
    def start_worker():
        return workers.start(billing_job.__name__, concurrency=2, env={"BILLING_ORDERS": orders})

    def order(what, fraction):
        (orders / f"{what}-{keys[int(ROWS * fraction)]}").touch()

    def wait_for_hold():
        wait_until((orders / "holding").exists, PATIENCE, "a chunk with uncommitted invoices")

    (orders := tmp_path / "orders").mkdir()
    worker = start_worker()
    with transaction.atomic():
        Subscription.objects.bulk_create((Subscription(cents=n, next_bill=DAY) for n in range(ROWS)), batch_size=5000)
        keys = list(Subscription.objects.order_by("pk").values_list("pk", flat=True))
        for fraction in (0.03, 0.3, 0.55, 0.97):
            order("fail", fraction)
        order("hold", 0.1)
        execution = billing_job.define(batch).launch({"day": DAY})

    wait_for_hold()
    worker.kill()
    (orders / "holding").unlink()
    assert Invoice.objects.count() < ROWS
    order("hold", 0.2)
    worker = start_worker()

    wait_for_hold()
    worker.terminate()
    assert worker.wait(PATIENCE) == 0
    assert "handed over" in worker.log() and execution.status.is_running
    start_worker()

    assert execution.wait(PATIENCE).status == "COMPLETED", execution.error
    assert not list(orders.glob("fail-*"))
    totals = Invoice.objects.aggregate(Count("pk"), Count("subscription", distinct=True), Sum("cents"))
    assert list(totals.values()) == [ROWS, ROWS, sum(range(ROWS))]
    assert Subscription.objects.filter(times_billed=1, next_bill=date(2027, 1, 31)).count() == ROWS
    assert execution.counts.written == ROWS
