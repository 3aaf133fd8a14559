"""A restart does not build on a completed step whose input file has changed since."""

import os
from pathlib import Path

import pytest

from batch_celery import Chunk, Flow, FlowStep, JobStep, Partitioned, Tasklet, end, fail
from batch_celery.items import CsvReader, one_per_file
from batch_celery.pipelines import After, Member, Pipeline
from tests.flows.scripted import ran, step

FIRST, SECOND, THIRD = "id\n1\n2\n", "id\n1\n3\n", "id\n4\n"


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "in.csv").write_text(FIRST)
    return path


def load(path="in.csv", writer=lambda items, ctx: None, **options):
    return Chunk("load", reader=CsvReader(path), writer=writer, **options)


def is_refused(execution):
    return execution.status == "FAILED" and ".csv has changed since step 'load'" in execution.error.message


def pipeline(batch, post):
    first = batch.job("first", load())
    return Pipeline(batch, "night", [first, Member(batch.job("second", post), after=After(first))])


SHAPES = {
    "step": lambda batch, post: batch.job("job", Flow(load(), post)),
    "partitioned": lambda batch, post: batch.job("job", Flow(Partitioned(load(), grid_size=2), post)),
    "flow step": lambda batch, post: batch.job("job", Flow(FlowStep("all", Flow(step("a"), Flow(load()))), post)),
    "completed child": lambda batch, post: batch.job("job", Flow(JobStep("run", batch.job("child", load())), post)),
    "failed child": lambda batch, post: batch.job("job", JobStep("run", batch.job("child", Flow(load(), post)))),
    "member": pipeline,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_replaced_file_is_refused_until_that_change_is_accepted(batch, source, shape):
    job = SHAPES[shape](batch, step("post", OSError, OSError, OSError, start_limit=4))
    job.run()
    source.write_text(SECOND)

    assert is_refused(refused := job.run())
    assert f"batch restart {refused.id} --accept-changed-files" in refused.error.message
    assert refused.restart(here=True, accept_changed_files=True).error.type != "InputError"
    assert job.run().error.type != "InputError"

    source.write_text(THIRD)
    assert is_refused(job.run())
    source.write_text(SECOND)
    assert job.run().status == "COMPLETED"


def test_no_transition_routes_around_the_refusal(sqlite_batch, source):
    post, heard = step("post", OSError), []
    tell = Tasklet("tell", lambda ctx: heard.append(ctx.execution_id))
    inner = Flow(load(), post).on(post, {"FAILED": fail(after=tell), "*": end()})
    run = JobStep("run", sqlite_batch.job("child", inner))
    sqlite_batch.job("first", run).run()
    source.write_text(SECOND)

    assert is_refused(sqlite_batch.job("job", Flow(run).on(run, {"FAILED": step("other"), "*": end()})).run())
    assert len(heard) == 2


def copy(path):
    path.unlink()
    path.write_text(FIRST)


@pytest.mark.parametrize("change", [Path.unlink, os.utime, copy])
def test_a_file_that_is_archived_touched_or_copied_is_no_change(sqlite_batch, source, change):
    job = sqlite_batch.job("job", Flow(load(), step("post", OSError)))
    job.run()
    change(source)

    assert ran(job.run()) == "COMPLETED: post"


def test_a_step_that_runs_again_reads_the_new_file(sqlite_batch, source):
    job = sqlite_batch.job("job", Flow(load(allow_start_if_complete=True), step("post", OSError)))
    job.run()
    source.write_text(SECOND)

    assert ran(job.run()) == "COMPLETED: load post"


def test_a_file_that_the_restart_itself_fetches_again_is_checked(sqlite_batch, source):
    texts = iter([FIRST, SECOND])
    fetch = Tasklet("fetch", lambda ctx: source.write_text(next(texts)) and None, allow_start_if_complete=True)
    job = sqlite_batch.job("job", Flow(fetch, load(), step("post", OSError)))
    job.run()

    assert is_refused(job.run())


def test_a_later_step_of_the_restart_may_rewrite_the_file(sqlite_batch, source):
    empty = Tasklet("empty", lambda ctx: source.write_text("") or None)
    job = sqlite_batch.job("job", Flow(load(), step("post", OSError), empty, step("last")))
    job.run()

    assert ran(job.run()) == "COMPLETED: post empty last"


def test_the_file_of_a_completed_partition_is_checked_while_a_failed_ones_may_be_mended(sqlite_batch, source):
    (other := Path("other.csv")).write_text("id\nx\n")
    typed = Chunk("load", reader=CsvReader("*.csv", {"id": int}), writer=lambda items, ctx: None)
    job = sqlite_batch.job("job", Partitioned(typed, one_per_file("*.csv")))
    assert job.run().status == "FAILED"
    other.write_text(THIRD)
    source.write_text(SECOND)

    assert "in.csv has changed in line 3" in job.run().error.message
    source.write_text(FIRST)
    assert job.run().status == "COMPLETED"


def test_the_mended_file_of_a_partitioned_step_is_the_one_that_counts(sqlite_batch, source):
    text = "id\n" + "".join(f"{n}\n" for n in range(100))
    source.write_text(text.replace("\n90\n", "\nninety\n"))
    typed = Chunk("load", reader=CsvReader("in.csv", {"id": int}), writer=lambda items, ctx: None, size=10)
    job = sqlite_batch.job("job", Flow(Partitioned(typed, grid_size=3), step("post", OSError)))
    job.run()
    source.write_text(text)

    assert [ran(job.run()), ran(job.run())] == ["FAILED: load post!", "COMPLETED: post"]
