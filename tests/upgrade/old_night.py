"""Run by the recorder under version 0.1.0: starts all of the jobs, and kills their worker when each is half done."""

import os
from datetime import date
from pathlib import Path

import sqlalchemy as sa

from tests.support.traps import Trap
from tests.support.waiting import wait_until
from tests.support.workers import Workers
from tests.upgrade import jobs
from tests.upgrade.jobs import batch

# Each of these keeps one slot. The partitioned job is last, so that its third partition finds none free.
HELD = [
    ("transferable", None, ["transferable at 17"]),
    ("fixed", None, ["fixed at 17"]),
    ("stopping", None, ["stopping at 17"]),
    ("repeating", None, ["repeating at 17"]),
    ("split", None, ["split at 17", "child at 17"]),
    ("ahead", None, ["ahead between commits"]),
    ("concluded", None, ["concluded between commits"]),
    ("csv", None, ["csv at 17"]),
    ("sql", None, ["sql at 17"]),
    ("submitting", "submitting", ["piece submitting 2 at 0"]),
    ("opening", "opening", ["opening claimed"]),
    ("stock", "other", ["evaluating claimed"]),
    ("partitioned", None, ["partitioned at 17"]),
]

repository = sa.create_engine(os.environ["UPGRADE_REPOSITORY"])


def launch(job, day=None):
    return batch.launch(job, {"day": day} if day else {})


def settle(held=0):
    """Wait until no unit is running or due, apart from those in traps."""
    query = sa.text("SELECT count(*) FROM batch_unit WHERE phase IN ('ready', 'running')")

    def is_still():
        with repository.connect() as connection:
            return connection.scalar(query) == held

    wait_until(is_still, what="the other units to end")


def make_input():
    for name in ("UPGRADE_REPOSITORY", "UPGRADE_STEP_DATABASE"):
        jobs.metadata.create_all(sa.create_engine(os.environ[name]))
    with repository.begin() as connection:
        rows = [{"n": n, "due": date(2020, 3, 1 + n // 4)} for n in range(jobs.ITEMS)]
        connection.execute(jobs.source.insert(), rows)
    lines = [f'{n},"Zoë, {n}"\n' for n in range(jobs.ITEMS)]
    Path("input.csv").write_text("".join(["n,name\n", *lines]), encoding="utf-8")


def end_some():
    batch.launch("invoice", jobs.INVOICE)
    launch("rates", "other").wait(60)
    for job in ("skipping", "failed_partition"):
        Trap(".", f"{job} at 17", "broken")
        launch(job)
    for pipeline, day in [("failed", "restarted"), ("failed", "rerun"), ("grown", "grown")]:
        Trap(".", f"post {day} at 0", "broken")
        launch(pipeline, day)
    for pipeline in ("waiting", "notified", "evaluating"):
        launch(pipeline, pipeline)
    settle()


def main():
    make_input()
    assert batch.migrate() is None
    with Workers(Path.cwd()) as workers:
        workers.start("tests.upgrade.old_worker", concurrency=sum(len(places) for *_, places in HELD))
        end_some()
        held = 0
        for pipeline in ("timer", "later_timer"):
            Trap(".", f"flaky {pipeline} at 0", "broken")
            launch(pipeline, pipeline)
            settle(held := held + 1)
        for job, day, places in HELD:
            traps = [Trap(".", place) for place in places]
            launch(job, day)
            for trap in traps:
                trap.wait()
            settle(held := held + len(traps) + (job == "partitioned"))
    launch("ready")
    launch("unopened", "unopened")
    batch.executions("stopping")[0].stop()
    batch.jobs["prices"].run({"day": "other"})


if __name__ == "__main__":
    main()
