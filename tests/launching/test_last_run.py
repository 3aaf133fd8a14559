from dataclasses import dataclass
from datetime import date

import pytest
import sqlalchemy as sa

from batch_celery import DefinitionError, Flow, NotRestartable, Partitioned, Tasklet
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

    assert [run(day="2026-03-03"), run(day="2026-03-01")] == ["2026-03-02", None]
    assert run(day="2026-03-05", new=True) == "2026-03-03"
    assert run(day="2026-03-06") == "2026-03-05"

    run(day="2026-02-01")
    sqlite_batch.purge(0)
    assert run(day="2026-03-07") == "2026-03-06"
    assert "2026" in (message := run(day="2026-03-04")) and "has been purged" in message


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


@pytest.mark.parametrize("days", ["abcd", [f"2026-03-0{n}" for n in range(1, 5)]])
@pytest.mark.parametrize("restarts_first", [False, True])
def test_a_restart_does_not_cover_rows_that_another_run_has_covered(sqlite_batch, days, restarts_first):
    copied, source = [], {"rows": 10, "down": False}

    def copy(ctx):
        start = ctx.last_run.job_state["up_to"] if ctx.last_run else 0
        assert not source["down"]
        copied.extend(range(start, source["rows"]))
        ctx.job_state["up_to"] = source["rows"]

    job = sqlite_batch.job("sync", Tasklet("copy", copy), last_run_per=[])
    job.run({"day": days[0]})
    source.update(rows=20, down=True)
    failed = [job.run({"day": day}) for day in days[1:3]]
    source["down"] = False

    covering = failed.pop(0).restart(here=True) if restarts_first else job.run({"day": days[3]})
    assert covering.status == "COMPLETED"
    for each in failed:
        with pytest.raises(NotRestartable, match=f"Execution {covering.id} of job 'sync' has gone on"):
            each.restart(here=True)
    assert copied == list(range(20))


def test_nor_does_one_whose_remaining_steps_never_ask_even_after_a_purge(batch):
    down = ["2026-03-02"]

    def plan(ctx):
        assert ctx.params.day != "2026-03-01" or not down
        ctx.job_state["since"] = ctx.last_run and ctx.last_run.params.day

    def copy(ctx):
        assert ctx.params.day not in down

    job = batch.job("sync", Flow(Tasklet("plan", plan), Tasklet("copy", copy)))
    monday, tuesday, wednesday = (job.run({"day": f"2026-03-0{n}"}) for n in (1, 2, 3))
    down.clear()

    assert f"Execution {wednesday.id} of job" in monday.restart(here=True).error.message
    assert batch.purge(0) == 1
    with pytest.raises(NotRestartable, match="A purged run of job 'sync' has gone on"):
        tuesday.restart(here=True)


@pytest.mark.parametrize("days", ["abc", ["2026-03-01", "2026-03-02", "2026-03-09"]])
def test_each_customer_has_a_watermark_of_its_own(sqlite_batch, monkeypatch, days):
    monkeypatch.setattr("batch_celery.engine.last_runs._PAGE", 1)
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
    job.run({"day": "2026-03-03"})

    assert (failed.status, failed.restart(here=True).status) == ("FAILED", "COMPLETED")


def test_a_new_sqlite_file_gets_no_answer_from_the_second_file_of_an_old_one(sqlite_url, tmp_path):
    for mark in ("old", "new"):
        with open_batch(sqlite_url) as batch:
            run = marking(batch, last_run_per=[])
            assert [run(file=mark), run(file="next")] == [None, mark]
        (tmp_path / "test.sqlite3").unlink()
