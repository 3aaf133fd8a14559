from dataclasses import dataclass
from datetime import date

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, DefinitionError, Flow, Partitioned, Tasklet
from batch_celery.engine import last_runs as answers
from batch_celery.repository.schema import kept_runs, last_runs
from tests.conftest import open_batch


@dataclass
class Day:
    day: date


def marking(batch, **options):
    """A function that runs a job, and returns the mark that this found in its last run."""

    def mark(ctx):
        ctx.connection.execute(sa.select(1))  # Its own transaction is open.
        ctx.job_state["found"] = ctx.last_run and ctx.last_run.job_state["mark"]
        ctx.job_state["mark"] = " ".join(map(str, ctx.params.values()))

    job = batch.job("sync", Tasklet("mark", mark), **options)

    def run(new=False, **params):
        execution = job.run(params, new=new)
        return execution.error.message if execution.error else execution.job_state["found"]

    return run


def rows(batch, table):
    with batch.repository.connect_live() if table.info["live"] else batch.repository.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def test_runs_follow_one_another_through_a_purge(batch):
    run = marking(batch, last_run_per=[])
    batch.job("other", Tasklet("mark", lambda ctx: ctx.job_state.update(mark="other"))).run()
    assert rows(batch, last_runs) == 0

    assert [run(file="b"), run(file="a"), run(file="c")] == [None, "b", "a"]
    assert batch.purge(0) == 4

    assert (rows(batch, last_runs), rows(batch, kept_runs)) == (1, 2)
    assert [run(file="d"), run(file="d", new=True), run(file="e")] == ["c", "d", "d"]


@pytest.mark.parametrize("params", [Day, None])
def test_an_old_day_neither_sees_a_later_one_nor_moves_the_mark_back(sqlite_batch, params):
    run = marking(sqlite_batch, params=params)
    run(day="2026-03-02")
    run(day="2026-03-05")

    assert [run(day="2026-03-03", new=True), run(day="2026-03-01", new=True)] == ["2026-03-02", None]
    assert "has covered this run's rows" in run(day="2026-03-04")
    assert run(day="2026-03-05", new=True) == "2026-03-03"
    assert run(day="2026-03-06") == "2026-03-05"

    run(day="2026-02-01", new=True)
    sqlite_batch.purge(0)
    assert run(day="2026-03-07") == "2026-03-06"
    assert "2026" in (message := run(day="2026-03-04", new=True)) and "has been purged" in message


def test_every_step_partition_and_restart_gets_the_same_answer(batch):
    seen, broken = [], {"second"}

    def look(ctx):
        if ctx.params.name == "second":
            seen.append((ctx.last_run.params.name, dict(ctx.last_run.job_state)))
            ctx.last_run.job_state["scribble"] = 1
        if ctx.params.name in broken:
            raise ValueError

    def mark(ctx):
        look(ctx)
        ctx.job_state["mark"] = date(2026, 3, len(ctx.params.name))

    spread = Partitioned(Tasklet("look", look), lambda ctx, size: {"a": {}, "b": {}})
    job = batch.job("sync", Flow(Tasklet("mark", mark), spread), last_run_per=[])
    job.run({"name": "first"})
    failed = job.run({"name": "second"})
    job.run({"name": "the third"})
    batch.purge(0)
    broken.clear()

    assert failed.restart(here=True).status == "COMPLETED"
    assert seen == [("first", {"mark": date(2026, 3, 5)})] * 4


def test_only_a_completed_run_counts(sqlite_batch):
    def look(ctx):
        ctx.job_state["last"] = ctx.last_run and (ctx.last_run.params.n, ctx.last_run.ended_at)
        assert ctx.params.n != 2

    job = sqlite_batch.job("sync", Tasklet("look", look), last_run_per=[])
    first = job.run({"n": 1})
    job.run({"n": 2}).abandon()
    job.launch({"n": 3}).stop()

    assert job.run({"n": 4}).job_state["last"] == [1, first.ended_at]


@pytest.mark.parametrize("values", [("a", "b", "c"), ("2026-03-02", "2026-03-03", "2026-03-04")])
def test_a_run_does_not_pass_one_that_is_still_running(sqlite_batch, values):
    run, (first, second, third) = marking(sqlite_batch, last_run_per=[]), values
    run(day=first)
    running = sqlite_batch.launch("sync", {"day": second})

    assert f"'{second}'}}, which is still running" in run(day=third)
    assert running.stop().restart(here=True).job_state["found"] == first
    assert run(day=third) == second


class Nightly:
    """A job that inserts the numbers that are new, two in a chunk."""

    def __init__(self, batch, **options):
        self.rows, self.bad, self.copied = 4, 2, []
        copy = Chunk("copy", reader=self.new_rows, processor=self.check, writer=self.write, size=2, resume="count")
        self.job = batch.job("sync", Flow(Tasklet("plan", self.plan), copy), last_run_per=[], **options)

    def plan(self, ctx):
        ctx.job_state.update(start=ctx.last_run.job_state["end"] if ctx.last_run else 0, end=self.rows)

    def new_rows(self, ctx):
        return list(range(ctx.job_state["start"], ctx.job_state["end"]))

    def check(self, row):
        assert row != self.bad
        return row

    def write(self, rows, ctx):
        self.copied += rows


@pytest.mark.parametrize("days", ["abcd", [f"2026-03-0{n}" for n in range(1, 5)]])
def test_no_run_passes_a_failed_one_or_goes_back_behind_a_completed_one(batch, days):
    nightly = Nightly(batch)
    monday = nightly.job.run({"day": days[0]})
    nightly.rows, nightly.bad = 6, None
    tuesday, wednesday = nightly.job.run({"day": days[1]}), nightly.job.run({"day": days[2]}, new=True)
    for each in tuesday, wednesday:
        assert f"execution {monday.id}, which has read ctx.last_run and ended FAILED" in each.error.message

    assert [each.restart(here=True).status for each in (monday, wednesday)] == ["COMPLETED"] * 2
    tuesday = tuesday.restart(here=True)
    assert "has covered this run's rows" in tuesday.error.message
    assert batch.purge(0) == 4
    assert "has covered this run's rows" in tuesday.restart(here=True).error.message

    nightly.rows = 7
    assert nightly.job.run({"day": days[3]}).status == "COMPLETED"
    assert nightly.copied == list(range(7))


def test_only_abandoning_a_failed_run_lets_the_next_one_repeat_its_rows(sqlite_batch):
    nightly = Nightly(sqlite_batch, restartable=False)
    failed = nightly.job.run(new=True)
    nightly.bad = None
    assert sqlite_batch.purge(0) == 0
    assert "Or abandon it" in nightly.job.run(new=True).error.message

    failed.abandon()
    assert nightly.job.run(new=True).status == "COMPLETED"
    assert nightly.copied == [0, 1, 0, 1, 2, 3]


def test_a_run_that_is_overtaken_between_its_check_and_its_answer_is_refused(sqlite_batch, monkeypatch):
    job, upsert = sqlite_batch.job("sync", Tasklet("look", lambda ctx: ctx.last_run)), answers.upsert

    def overtaken(*arguments):
        monkeypatch.undo()
        earlier = sqlite_batch.launch("sync", {"day": "2026-03-01"})
        assert answers.of_instance(sqlite_batch.repository, "sync", earlier.record.instance_id) is None
        upsert(*arguments)

    monkeypatch.setattr(answers, "upsert", overtaken)
    assert "has read ctx.last_run and is still running" in job.run({"day": "2026-03-02"}).error.message


@pytest.mark.parametrize("days", ["abc", ["2026-03-01", "2026-03-02", "2026-03-09"]])
def test_each_customer_has_a_watermark_of_its_own(sqlite_batch, monkeypatch, days):
    monkeypatch.setattr("batch_celery.engine.last_runs._PAGE", 1)
    monkeypatch.setattr("batch_celery.engine.run_overlap._FIRST_PAGE", 1)
    run, (first, second, third) = marking(sqlite_batch, last_run_per="customer"), days
    assert [run(customer=each, day=first) for each in "xyz"] == [None] * 3
    waiting = sqlite_batch.launch("sync", {"customer": "z", "day": second})
    assert [run(customer=each, day=second) for each in "xy"] == [f"x {first}", f"y {first}"]
    assert waiting.stop().restart(here=True).job_state["found"] == f"z {first}"

    sqlite_batch.purge(0)
    assert [run(customer=each, day=third) for each in "yxz"] == [f"{each} {second}" for each in "yxz"]
    assert "no identifying parameter of that name" in run(day=third)
    with pytest.raises(DefinitionError, match=r"got 'customer'\. It has: day"):
        sqlite_batch.job("other", Tasklet("a", lambda ctx: None), params=Day, last_run_per="customer")


@pytest.mark.parametrize("more", [{}, {"day": "2026-03-01"}])
def test_a_job_that_does_not_say_whether_customers_share_a_watermark_is_refused(sqlite_batch, sqlite_url, more):
    assert "give the job last_run_per=['customer']" in marking(sqlite_batch)(customer="x", **more)

    with open_batch(sqlite_url) as deployed:
        run = marking(deployed, last_run_per=["customer"])
        assert [run(customer=each, **more) for each in "xy"] == [None, None]


def test_the_nearest_run_is_found_in_any_zone_and_spelling(batch):
    run = marking(batch)
    for at in ("2026-02-27T23:00+00:00", "2026-02-28T23:00+00:00", "2026-03"):
        run(at=at)

    assert run(at="2026-03-01T01:00+00:00") == "2026-03"
    run(at="2026-03-02T02:00+14:00")
    assert run(at="2026-03-01T01:00-12:00") == "2026-03-02T02:00+14:00"


def test_an_old_day_that_is_repeated_on_purpose_can_be_restarted(sqlite_batch):
    broken = []

    def look(ctx):
        ctx.job_state["is_first"] = ctx.last_run is None
        assert not broken

    job = sqlite_batch.job("sync", Tasklet("look", look))
    job.run({"day": "2026-03-01"})
    job.run({"day": "2026-03-02"})
    broken.append(True)
    failed = job.run({"day": "2026-03-02"}, new=True)
    broken.clear()

    assert (failed.status, failed.restart(here=True).status) == ("FAILED", "COMPLETED")


def test_a_new_sqlite_file_gets_no_answer_from_the_second_file_of_an_old_one(sqlite_url, tmp_path):
    for mark in ("old", "new"):
        with open_batch(sqlite_url) as batch:
            run = marking(batch, last_run_per=[])
            assert [run(file=mark), run(file="next")] == [None, mark]
        (tmp_path / "test.sqlite3").unlink()
