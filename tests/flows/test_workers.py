"""Parallel work and stopping, on stock workers. The test's own process is the operator."""

from contextlib import closing

import pytest
import redis
import sqlalchemy as sa

from tests.flows.live_app import ROWS, define
from tests.flows.scripted import ran
from tests.flows.sites import open_site
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

APP = "tests.flows.live_app"
SIX, NINE = list(range(1, 7)), list(range(1, 10))
MODES = {
    "broker": ("postgresql", "redis"),
    "database-sqlite": ("sqlite", "batch"),
    "database-mysql": ("mysql", "batch"),
}


def prepare(site):
    define(site.batch)
    ROWS.create(site.db)
    return site


@pytest.fixture(scope="module", params=MODES)
def site(request):
    with open_site(request, *MODES[request.param]) as site:
        site.workers.start(APP, env=prepare(site).env, concurrency=3)
        yield site


class Play:
    def __init__(self, site, folder):
        self.site, self.folder = site, folder

    def launch(self, job):
        return self.site.batch.jobs[job].launch({"folder": self.folder})

    def wait_for_arrivals(self, count):
        wait_until(lambda: len(list(self.folder.glob("at-*"))) >= count, what=f"{count} steps to reach the gate")

    def open_gate(self):
        (self.folder / "go").touch()

    def stop_at_gate(self, execution, arrivals=1):
        self.wait_for_arrivals(arrivals)
        assert execution.stop().status == "STOPPING"
        self.open_gate()
        return execution.wait(60)

    def rows(self):
        found = {}
        with self.site.db.connect() as connection:
            for row in connection.execute(sa.select(ROWS).filter_by(folder=str(self.folder)).order_by("item")):
                found.setdefault(row.source, []).append(row.item)
        return found


@pytest.fixture
def play(site, tmp_path):
    play = Play(site, tmp_path)
    yield play
    play.open_gate()  # so that a failed test keeps no slot


@pytest.mark.parametrize("job", ["branches", "partitions"])
def test_branches_and_partitions_really_run_at_the_same_time(play, job):
    execution = play.launch(job).wait(90)

    assert execution.status == "COMPLETED"
    assert len({each.state["pid"] for each in execution.steps[0].partitions or execution.steps}) == 3


def test_partitions_that_race_for_the_last_skip_share_one_total_limit(play):
    execution = play.launch("allowance").wait(90)

    assert execution.steps["load"].partition_statuses == {"COMPLETED": 2, "FAILED": 1}
    assert (execution.error.type, len(list(execution.skips()))) == ("SkipLimitExceeded", 2)
    assert list(play.rows().values()) == [NINE[1:]] * 2


def test_a_stop_inside_a_chunk_commits_that_chunk_and_starts_nothing_more(play):
    stopped = play.stop_at_gate(play.launch("chunk"))

    assert (ran(stopped), stopped.exit_code, play.rows()) == ("STOPPED: a^", "STOPPED", {"a": SIX})
    assert (play.folder / "ended-STOPPED").exists()
    assert ran(stopped.restart().wait(60)) == "COMPLETED: a last"
    assert play.rows() == {"a": NINE, "last": [1]}


@pytest.mark.parametrize(("job", "rows"), [("backoff", NINE), ("polite", [1]), ("repeating", [1])])
def test_a_stop_reaches_a_step_that_is_waiting_or_repeating(play, job, rows):
    execution = play.launch(job)
    play.wait_for_arrivals(1)

    assert (ran(execution.stop().wait(60)), play.rows()) == ("STOPPED: a^", {})
    play.open_gate()
    assert ran(execution.restart().wait(60)) == "COMPLETED: a last"
    assert play.rows() == {"a": rows, "last": [1]}


def test_a_stop_that_comes_too_late_for_the_last_step_lets_the_job_complete(play):
    assert ran(play.stop_at_gate(play.launch("final"))) == "COMPLETED: a"


def test_a_stop_reaches_every_branch(play):
    stopped = play.stop_at_gate(play.launch("split"), 2)

    assert (ran(stopped), play.rows()) == ("STOPPED: a^ inner^ b^", {"a": SIX, "b": SIX})
    assert stopped.restart().wait(60).status == "COMPLETED"
    assert play.rows() == {"a": NINE, "b": NINE, "after": [1], "last": [1]}


def test_a_stop_reaches_running_and_queued_partitions(play):
    stopped = play.stop_at_gate(play.launch("partitioned"), 3)

    assert (ran(stopped), stopped.steps["load"].partition_statuses) == ("STOPPED: load^", {"STOPPED": 5})
    assert list(play.rows().values()) == [SIX] * 3
    assert stopped.restart().wait(60).status == "COMPLETED"
    assert play.rows() == dict.fromkeys("abcde", NINE) | {"last": [1]}


def test_a_stop_reaches_children_and_their_children(play):
    batch = play.site.batch

    stopped = play.stop_at_gate(play.launch("parent"), 2)

    assert (ran(stopped), play.rows()) == ("STOPPED: run^ b^", {"a": SIX, "b": SIX})
    assert [ran(batch.executions(name)[0]) for name in ("middle", "leaf")] == ["STOPPED: run^", "STOPPED: a^"]
    assert stopped.restart().wait(60).status == "COMPLETED"
    assert play.rows() == {"a": NINE, "b": NINE, "after": [1], "last": [1]}


def test_a_child_that_is_stopped_by_itself_stops_its_parent(play):
    parent = play.launch("parent")
    play.wait_for_arrivals(2)

    play.stop_at_gate(play.site.batch.executions("leaf")[0])

    assert (ran(parent.wait(60)), play.rows()) == ("STOPPED: run^ b", {"a": SIX, "b": NINE})
    assert ran(parent.restart().wait(60)) == "COMPLETED: run last"


def test_a_job_that_is_stopped_while_it_waits_for_a_slot_ends_at_once(play, tmp_path_factory):
    busy = play.launch("partitioned")
    play.wait_for_arrivals(3)
    other = Play(play.site, tmp_path_factory.mktemp("other"))

    queued = other.launch("chunk").stop().wait(60)
    other.open_gate()
    play.open_gate()

    assert (busy.wait(60).status, ran(queued), other.rows()) == ("COMPLETED", "STOPPED: a^", {})
    assert queued.restart().wait(60).status == "COMPLETED"
    assert other.rows() == {"a": NINE, "last": [1]}


@pytest.mark.parametrize("mode", ["broker", "database"])
def test_handler_overrides_the_mode_and_one_slot_runs_any_job(request, mode, tmp_path):
    # With no rescue in sight, a step that is meant for the broker can arrive in no other way.
    with open_site(request, "sqlite", "redis", mode=mode, rescue_after=3600) as site:
        play, launched, sent = Play(prepare(site), tmp_path), [], {}
        with closing(redis.Redis.from_url(site.env["CELERY_BROKER_URL"])) as broker:
            for handler in (None, "broker", "database"):
                before = broker.llen("celery")
                launched.append(play.launch(f"by-{handler}"))
                sent[handler] = broker.llen("celery") - before
        play.open_gate()
        launched += [play.launch(job) for job in ("parent", "split", "partitioned")]

        site.workers.start(APP, env=site.env, concurrency=1)

        assert sent == {None: int(mode == "broker"), "broker": 1, "database": 0}
        assert [each.wait(90).status for each in launched] == ["COMPLETED"] * 6
