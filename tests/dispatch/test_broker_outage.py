from batch_celery import NodeStatus, Status
from tests.support.waiting import wait_until


def test_a_job_says_that_it_waits_for_workers_that_have_lost_their_broker(start, redis_server, monkeypatch):
    monkeypatch.setenv("BATCH_HEARTBEAT_INTERVAL", "0.5")
    monkeypatch.setenv("BATCH_UNREACHABLE_AFTER", "3")
    batch, _ = start()

    redis_server.kill()
    wait_until(lambda: batch.nodes()[0].status is NodeStatus.DISCONNECTED, what="the worker to say so")
    execution = batch.launch("sequence")

    waiting = ["Step 's0' is waiting, because the workers that could run it cannot reach their broker."]
    wait_until(lambda: execution.waiting_for == waiting, what="the reason")
    redis_server.start()
    assert execution.wait(90).status is Status.COMPLETED
