"""Limits, `max_parallel` and fair turns on real workers."""

import contextlib
import json
import os
import sys
from collections import Counter
from itertools import combinations

import pytest
import sqlalchemy as sa

from batch_celery import NodeStatus
from tests.limits.app import journal, make
from tests.support.cluster import QUICK
from tests.support.processes import ROOT, Process
from tests.support.waiting import wait_until
from tests.waiting.test_workers import SLOW

APP = "tests.limits.app"
LAUNCHERS, IMPORTS, CUSTOMERS, KILLS = (10, 200, 20, 4) if os.environ.get("LIMITS_FULL_SIZE") else (2, 20, 5, 1)


@pytest.fixture
def cluster(request, workers, database_url):
    """Gives the launching side's batch, and a function that starts a worker."""
    with contextlib.ExitStack() as cleanup:

        def make_cluster(mode, **settings):
            broker = request.getfixturevalue("redis_url") if mode == "broker" else "batch://"
            conf = QUICK | {"batch_database_url": database_url, "broker_url": broker} | settings
            batch = cleanup.enter_context(contextlib.closing(make(conf)))
            cleanup.callback(workers.close)
            batch.migrate()

            def start(**options):
                return workers.start(APP, env=start.env, **options)

            start.env = {"LIMITS_CONF": json.dumps(conf)}
            return batch, start

        yield make_cluster


def most_at_once(spans):
    running = most = 0
    for _, change in sorted([(began, 1) for began, _ in spans] + [(ended, -1) for _, ended in spans]):
        running += change
        most = max(most, running)
    return most


@pytest.mark.parametrize(
    ("database_url", "mode"), [("postgresql", "broker"), ("mysql", "database")], indirect=["database_url"]
)
def test_limits_hold_while_processes_launch_and_workers_are_killed(cluster, workers, mode, tmp_path):
    batch, start = cluster(mode)
    start(concurrency=2, wait=False)
    victim = start(concurrency=2)
    imports = [(number % CUSTOMERS, number) for number in range(IMPORTS)]
    env = os.environ | start.env | {"PYTHONPATH": str(ROOT)}
    with contextlib.ExitStack() as cleanup:
        launchers = []
        for index in range(LAUNCHERS):
            share = json.dumps(imports[index * IMPORTS // LAUNCHERS : (index + 1) * IMPORTS // LAUNCHERS])
            launchers.append(
                Process(
                    [sys.executable, "-m", APP, share], tmp_path / f"{index}.log", env=env, cwd=tmp_path, forked=True
                )
            )
            cleanup.callback(launchers[-1].kill)

        def is_loading(worker):
            return any(group == worker.pid for _, _, group in journal(tmp_path))

        for kill in range(KILLS):
            wait_until(lambda victim=victim: is_loading(victim), what="the victim to run a step")
            victim.kill()
            victim = start(concurrency=2) if kill < KILLS - 1 else None
        assert [launcher.wait() for launcher in launchers] == [0] * LAUNCHERS, launchers[0].log()

    runs = [execution.wait(180) for execution in reversed(batch.executions("import"))]

    launches = {execution_id: times for what, execution_id, times in journal(tmp_path) if what == "launch"}
    assert Counter(run.status for run in runs) == {"COMPLETED": IMPORTS}
    assert 1 < most_at_once([(run.started_at, run.ended_at) for run in runs]) <= 3
    for customer in range(CUSTOMERS):
        own = sorted((run for run in runs if run.params.customer == customer), key=lambda run: run.started_at)
        assert most_at_once([(run.started_at, run.ended_at) for run in own]) == 1
        # None started before one whose launch had returned when its own began. Launches that overlap have no order.
        assert not any(launches[later.id][1] < launches[sooner.id][0] for sooner, later in combinations(own, 2))
    with batch.repository.read() as connection:
        wait_until(lambda: not connection.scalar(sa.text("SELECT count(*) FROM batch_permit")), what="no permit")


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("mode", ["database", "broker"])
def test_executions_take_turns(cluster, mode, tmp_path):
    # With a broker, no sweep and no rescue comes in time to help.
    batch, start = cluster(mode, **(SLOW if mode == "broker" else {}))
    start()
    wait_until(lambda: [node for node in batch.nodes() if node.status is NodeStatus.ACTIVE], what="the worker to join")

    def parts_of(execution):
        return [number for _, execution_id, number in journal(tmp_path) if execution_id == execution.id]

    large = [batch.launch("large", {"n": 400, "pause": 0.05}, new=True) for _ in range(2)]
    wait_until(lambda: all(map(parts_of, large)), what="both plans to begin")
    assert batch.launch("small").wait(30).status == "COMPLETED"
    assert batch.launch("naps").wait(30).status == "COMPLETED"
    # More partitions than fit in a window of messages.
    third = batch.launch("large", {"n": 12}).wait(30)

    assert third.status == "COMPLETED" and sorted(parts_of(third)) == list(range(12))
    assert all(0 < len(parts_of(execution)) < 200 for execution in large)
    assert [execution.stop().wait(30).status for execution in large] == ["STOPPED"] * 2


@pytest.mark.parametrize(
    ("database_url", "mode"), [("postgresql", "broker"), ("mysql", "database")], indirect=["database_url"]
)
def test_max_parallel_holds_through_a_stop_a_wait_a_failure_and_a_takeover(cluster, mode, tmp_path):
    batch, start = cluster(mode)
    start(concurrency=3)

    def check(execution, status):
        assert execution.wait(60).status == status
        begun = [each for each in execution.steps["gated"].partitions if each.started_at]
        assert most_at_once([(each.started_at, each.ended_at) for each in begun]) <= 2
        return {int(each.partition): each.status for each in begun if each.started_at >= execution.created_at}

    first = batch.launch("gated", {"n": 8})
    wait_until(lambda: len(journal(tmp_path)) == 2, what="two partitions to begin")
    first.stop()
    (tmp_path / "go").touch()
    assert check(first, "STOPPED") == {0: "COMPLETED", 1: "STOPPED"}

    second = first.restart()
    assert check(second, "FAILED") == {number: "FAILED" if number == 2 else "COMPLETED" for number in range(1, 8)}
    assert journal(tmp_path).count(["gated", 3]) == 2

    (tmp_path / "mended").touch()
    assert check(second.restart(), "COMPLETED") == {2: "COMPLETED"}
