"""Django's ORM in steps on real workers, with Celery's own Django fixup."""

from tests.django.project.billing.models import Invoice, Subscription
from tests.support.waiting import wait_until

JOBS = "tests.django.project.dying_jobs"
POOLS = {"sqlite": "solo", "postgresql": "prefork", "mysql": "threads"}


def test_each_invoice_is_written_once_through_retries_a_skip_and_a_kill(batch, db, workers, tmp_path):
    Subscription.objects.bulk_create(Subscription(cents=number) for number in range(20))
    log, pool = tmp_path / "callbacks.log", POOLS[db.dialect.name]
    log.touch()
    first = workers.start(JOBS, pool=pool)
    execution = batch.launch("dying", {"log": str(log)})
    wait_until(lambda: "stuck" in log.read_text())
    first.kill()
    workers.start(JOBS, pool=pool)

    assert execution.wait(timeout=60).status == "COMPLETED"
    billed = [number for number in range(20) if number != 18]
    assert sorted(Invoice.objects.values_list("cents", flat=True)) == billed
    assert sorted(Subscription.objects.filter(times_billed=1).values_list("cents", flat=True)) == billed
    assert [int(line) for line in log.read_text().split() if line != "stuck"] == billed
