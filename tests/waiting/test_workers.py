"""Waits on real workers."""

import json
import os
import sys
import time
from collections import Counter
from contextlib import closing
from itertools import pairwise

import pytest

from batch_celery.engine import queueing, sleeping
from tests.support.commands import Commands
from tests.support.processes import ROOT, Process
from tests.support.waiting import wait_until
from tests.waiting.app import build

SLEEPERS = int(os.environ.get("WAITING_STEPS", 20))
# So long that a step which had to wait for a heartbeat or a rescue would fail the test.
SLOW = {
    "batch_heartbeat_interval": 100,
    "batch_rescue_after": 100,
    "batch_unreachable_after": 300,
    "batch_remove_after": 600,
}


def start(workers, **conf):
    workers.start("tests.waiting.app", env={"WAITING_CONF": json.dumps(conf)})
    return closing(build(conf))


@pytest.mark.parametrize(("database", "broker"), [("postgres", None), ("mysql", "redis")])
def test_one_slot_serves_many_waiting_steps_and_wakes_each_in_time(request, workers, database, broker):
    url = request.getfixturevalue(f"{database}_url")
    broker_url = request.getfixturevalue("redis_url") if broker else "batch://"
    with start(workers, batch_database_url=url, broker_url=broker_url, **SLOW) as batch:
        # With a broker, that is more partitions than get a message at first.
        count = queueing._SMALLEST_WINDOW + 3 if broker else 3
        long = batch.jobs["naps"].launch({"seconds": 3600, "count": count})
        wait_until(lambda: f"{count} partitions" in "".join(long.waiting_for))

        step = batch.jobs["nap"].launch({"seconds": 0.2}).wait(40).steps["nap"]

        assert (step.status, step.attempts) == ("COMPLETED", [])
        assert all(later - earlier > 0.19 for earlier, later in pairwise(step.state["times"]))
        assert batch.jobs["naps"].launch({"seconds": 0.05, "count": 3}).wait(40).status == "COMPLETED"
        long.stop()
        assert long.status == "STOPPED"


def test_waiting_steps_use_no_slot_and_add_no_statement_to_an_idle_node(workers, sqlite_url):
    log = workers.folder / "statements"

    def idle_statements():
        """The different statements of a stretch that has at least two heartbeats."""
        began, seen = time.monotonic(), len(log.read_text().splitlines())
        wait_until(lambda: "".join(log.read_text().splitlines()[seen:]).count("UPDATE batch_node") >= 3)
        lines = log.read_text().splitlines()[seen:-1]
        # No statement comes more often than the polls, of which a node makes ten a second and four for the broker.
        assert max(Counter(lines).values()) <= 14 * (time.monotonic() - began) + 4
        return set(lines)

    conf = {"batch_heartbeat_interval": 0.3, "batch_poll_interval": 0.1}
    with start(workers, batch_database_url=sqlite_url, broker_url="batch://", **conf) as batch:
        wait_until(batch.nodes)
        before = idle_statements()
        execution = batch.jobs["naps"].launch({"seconds": 3600, "count": SLEEPERS})
        wait_until(lambda: f"{SLEEPERS:,} partitions" in "".join(execution.waiting_for), timeout=300)
        wait_until(lambda: [node.busy for node in batch.nodes()] == [0])

        assert {each for each in idle_statements() - before if "batch_unit" in each} == set()


def test_the_worker_of_batch_run_waits_with_its_job(workers, sqlite_url):
    conf = json.dumps({"batch_database_url": sqlite_url, "broker_url": "batch://", **SLOW})
    with Commands("tests.waiting.app", workers.folder, WAITING_CONF=conf) as commands:
        result = commands.start("run", "nap", "seconds=0.3", "--workers", "1", "--json").result()
    assert (result.code, result.json["steps"][0]["attempt"]) == (0, 3), result.err


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_waits_does_not_stay_started(sqlite_url, tmp_path):
    conf = {"batch_database_url": sqlite_url, "broker_url": "batch://"}
    (tmp_path / "run.py").write_text(
        f"from tests.waiting.app import *\nbuild({conf}).jobs['nap'].run({{'seconds': 3600}})"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    process = Process([sys.executable, "run.py"], tmp_path / "log", cwd=tmp_path, env=env)
    with closing(build(conf)) as batch:
        try:
            [execution] = wait_until(
                lambda: [each for each in batch.executions() if "early" in "".join(each.waiting_for)]
            )
        finally:
            process.kill()
        wait_until(lambda: batch.jobs["nap"].run({"seconds": 0}, new=True) and not execution.status.is_running)
        assert (execution.error.type, sleeping.wake_in(batch.repository)) == ("OwnerLost", None)
