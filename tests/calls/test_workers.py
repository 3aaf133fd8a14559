"""Charging through a service on loopback, on real workers. CALL_ROWS=1200 runs the first test at full size."""

import contextlib
import os

import pytest
import sqlalchemy as sa

from tests.calls import app
from tests.calls.service import ends
from tests.support.cluster_jobs import numbers
from tests.support.payments import Payments, is_declined, most_in_a_window
from tests.support.waiting import wait_until

ROWS = int(os.environ.get("CALL_ROWS", "120"))


class Billing:
    def __init__(self, batch, db, workers, service):
        self.batch, self.db, self.workers, self.service = batch, db, workers, service

    def start(self, **options):
        url = self.db.url.render_as_string(hide_password=False)
        return self.workers.start("tests.calls.app", env={"CALLS_DATABASE": url}, **{"concurrency": 1} | options)

    def launch(self, job, rows, **params):
        return self.batch.jobs[job].launch({"run": job, "rows": rows, "service": self.service.url, **params})

    def wait_for_requests(self, count):
        wait_until(lambda: len(self.service.arrived) >= count, 120, f"{count} requests")

    def check(self, execution, rows):
        """Everyone is charged once, and every charge is written once. Returns the numbers in the order of writing."""
        ends(execution.wait(180))
        expected, run = [n for n in range(rows) if not is_declined(n)], execution.params["run"]
        with self.db.connect() as connection:
            written = list(connection.scalars(sa.select(numbers.c.n).where(numbers.c.run == run)))
        assert (self.service.charged(run), sorted(written), self.service.shared_keys) == (expected, expected, [])
        totals = execution.instance_steps["charge"].totals
        assert (totals.read, totals.skipped) == (rows, rows - len(expected))
        return written


@pytest.fixture
def billing(database_url, db, workers):
    numbers.create(db)
    with contextlib.closing(app.build(database_url)) as batch, Payments(trouble=0.05) as service:
        yield Billing(batch, db, workers, service)
        workers.close()


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_three_workers_keep_the_rate_and_charge_nobody_twice_although_they_are_killed(billing):
    running = [billing.start() for _ in range(3)]
    execution = billing.launch("spread", ROWS)

    for requests in range(40, ROWS, max(40, ROWS // 8)):
        billing.wait_for_requests(requests)
        running.pop(0).kill()
        running.append(billing.start(wait=False))

    billing.check(execution, ROWS)
    service = billing.service
    assert max(service.answered.values()) > 1 and set(service.statuses) == {200, 402, 429, 500}
    # A busy test machine can hold up the service's own threads for longer than the rate's margin.
    assert most_in_a_window(service.sent) <= 20
    print("The most that arrived in one second:", most_in_a_window(service.arrived))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_warm_shutdown_a_stop_and_a_time_limit_repeat_no_call(billing):
    first = billing.start()
    execution = billing.launch("plain", 100)
    billing.wait_for_requests(15)
    first.terminate()
    first.wait(60)
    billing.start()
    billing.wait_for_requests(len(billing.service.arrived) + 10)
    ends(execution.stop().wait(60), "STOPPED")

    written = billing.check(execution.restart(), 100)
    assert written == sorted(written)

    billing.service.trouble = 0
    hung = billing.launch("hangs", 6, hangs_in=execution.id + 2)
    assert "TimeLimit" in ends(hung.wait(60), "FAILED").error.type
    billing.check(hung.restart(), 6)
    assert set(billing.service.answered.values()) == {1}


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_other_pools(billing, pool):
    if pool == "gevent":
        pytest.importorskip("gevent")
    billing.service.trouble = 0
    billing.start(pool=pool, concurrency=2)

    billing.check(billing.launch("plain", 20), 20)
    outcome = ("FAILED", "Give it a plain function") if pool == "gevent" else ()
    ends(billing.launch("async", 5).wait(60), *outcome)
