"""The example app on pytest-celery's fixtures, with local processes for containers. test_smoke.py runs this."""

import pytest
from pytest_celery import CeleryTestWorker, CeleryWorkerCluster

from batch_celery.testing.containers import LocalContainer
from tests.support.waiting import wait_until
from workers.reconcile import reconcile

DAY = {"day": "2026-03-02", "payments": 2_000, "damaged": 3}


@pytest.fixture
def batch_app(monkeypatch):
    monkeypatch.setenv("BATCH_RESCUE_AFTER", "0.2")
    return "workers"


def is_reconciled(execution):
    """The job's last step checks that the breaks explain the difference, so no row was lost or written twice."""
    assert execution.wait(60).status == "COMPLETED", execution.error
    return execution.job_state["rejected_lines"] == 3 and execution.job_state["breaks"] >= 3


def test_a_scheduled_launch_goes_through_the_broker_and_survives_a_killed_process(celery_setup, batch_sandbox):
    assert celery_setup.ready()
    assert celery_setup.app.control.ping([celery_setup.worker.hostname()], timeout=30)

    with batch_sandbox.fail_at("match_ledger", 1_000, kill=True):
        reconcile.s(DAY).delay()
        (execution,) = wait_until(batch_sandbox.batch.executions, what="the launch")
        assert is_reconciled(execution)

    celery_setup.worker.assert_log_exists("Task batch.launch")
    celery_setup.worker.assert_log_exists("SIGKILL")


class TestTwoWorkers:
    @pytest.fixture
    def celery_worker_cluster(self, celery_worker, batch_sandbox):
        second = CeleryTestWorker(LocalContainer(batch_sandbox.start_worker()), celery_worker.app)
        return CeleryWorkerCluster(celery_worker, second)

    def test_a_failed_job_restarts_after_a_worker_and_the_broker_are_lost(self, celery_setup, batch_sandbox):
        with batch_sandbox.fail_at("match_statement", 1_500):
            failed = reconcile.launch(DAY).wait(60)
        assert failed.error.type == "InjectedFailure"

        celery_setup.worker.kill()
        celery_setup.broker.kill()
        restarted = failed.restart()
        celery_setup.broker.restart()

        assert is_reconciled(restarted)
        assert "load_statement" not in restarted.steps
        step = restarted.steps["match_statement"]
        assert step.counts.read == step.totals.read - 1_499
