"""Fourteen ways in which Spring Batch 6.0.4 was recorded going wrong. Each test's docstring says what Spring does."""

import pytest
import sqlalchemy as sa

from batch_celery import Flow, FlowStep, JobStep, Split, end, fail, stop
from tests.conformance.chunk_harness import ChunkCase
from tests.flows.scripted import decide, ran, step


def test_a_loop_does_its_work_on_every_pass_after_a_restart(sqlite_batch):
    """loop_skips_work: a step that finished in the earlier run is skipped on every pass."""
    more = decide("more", "AGAIN", "AGAIN", "AGAIN")
    a = step("a")
    job = sqlite_batch.job("job", Flow(a, step("b", None, OSError), more).on(more, {"AGAIN": a, "*": step("z")}))

    assert ran(job.run()) == "FAILED: a b a b!"
    assert ran(job.run()) == "COMPLETED: b a b a b z"


def test_a_stop_that_restarts_at_its_own_completed_step_runs_it_again(sqlite_batch):
    """loop_skips_work: the restart never ends."""
    poll = step("poll", "WAIT", "WAIT")
    job = sqlite_batch.job("job", Flow(poll).on(poll, {"WAIT": stop(restart_at=poll), "COMPLETED": end()}))

    assert [ran(job.run()) for _ in range(3)] == ["STOPPED: poll", "STOPPED: poll", "COMPLETED: poll"]


@pytest.mark.parametrize("kind", ["job step", "flow step"])
@pytest.mark.parametrize("after", [[], ["next"]], ids=["last", "followed"])
def test_a_nested_failure_with_a_custom_exit_code_fails_the_job(sqlite_batch, kind, after):
    """failure_taken_for_success: the job goes on, or ends COMPLETED."""
    a = step("a", OSError)
    inner = Flow(a).on(a, {"FAILED": fail("EARLY TERMINATION"), "*": end()})
    nested = JobStep("nested", sqlite_batch.job("child", inner)) if kind == "job step" else FlowStep("nested", inner)
    job = sqlite_batch.job("job", Flow(nested, *map(step, after)))

    first = job.run()

    assert (first.status, first.steps["nested"].exit_code) == ("FAILED", "EARLY TERMINATION")
    assert "next" not in first.steps
    assert job.run().status == "COMPLETED"


def test_a_stop_halts_before_any_step_has_run(sqlite_batch):
    """stop_ignored: the stop is passed."""
    gate = decide("gate")
    job = sqlite_batch.job("job", Flow(gate).on(gate, {"*": stop(restart_at=step("a"))}))

    assert [ran(job.run()) for _ in range(2)] == ["STOPPED:", "COMPLETED: a"]


def test_a_stop_in_a_branch_halts_during_a_restart(sqlite_batch):
    """stop_ignored: the stop is passed, and the step behind it is lost."""
    a = step("a", OSError)
    branch = Flow(a).on(a, {"COMPLETED": stop(restart_at=step("b"))})
    job = sqlite_batch.job("job", Flow(step("first"), Split(branch, step("c")), step("z")))

    assert [ran(job.run()) for _ in range(3)] == ["FAILED: first a! c", "STOPPED: a", "COMPLETED: b z"]


def test_a_stop_halts_once_even_if_its_step_runs_again(sqlite_batch):
    """stop_repeats: every restart stops again."""
    a = step("a", allow_start_if_complete=True)
    job = sqlite_batch.job("job", Flow(a).on(a, {"COMPLETED": stop(restart_at=step("b"))}))

    assert [ran(job.run()) for _ in range(2)] == ["STOPPED: a", "COMPLETED: a b"]


def test_a_stopped_inner_flow_needs_no_outer_transition(sqlite_batch):
    """stop_needs_transition: the job fails."""
    a = step("a")
    inner = Flow(a).on(a, {"COMPLETED": stop(restart_at=step("b"))})
    job = sqlite_batch.job("job", Flow(inner).on(inner, {"COMPLETED": step("c")}))

    assert [ran(job.run()) for _ in range(2)] == ["STOPPED: a", "COMPLETED: b c"]


def test_an_ending_that_was_overtaken_leaves_no_exit_code(sqlite_batch):
    """stale_exit_code: COMPLETED with the code FAILED, or STOPPED."""
    inner, b = Flow(step("a", OSError)), step("b")
    handled = sqlite_batch.job("handled", Flow(inner).on(inner, {"FAILED": step("mend"), "*": end()})).run()
    paused = sqlite_batch.job(
        "paused", Flow(step("always", allow_start_if_complete=True), b).on(b, {"COMPLETED": stop(restart_at=step("c"))})
    )

    assert (ran(handled), handled.exit_code) == ("COMPLETED: a! mend", "COMPLETED")
    assert [paused.run().exit_code for _ in range(2)] == ["STOPPED", "COMPLETED"]


def test_a_failure_that_is_routed_into_a_split_is_abandoned(sqlite_batch):
    """abandon_before_split: that depends on the thread pool."""
    a = step("a", OSError)
    job = sqlite_batch.job("job", Flow(a).on(a, {"FAILED": Split(step("b", OSError), step("c")), "*": end()}))

    assert [ran(job.run()) for _ in range(2)] == ["FAILED: a~ b! c", "COMPLETED: b"]


@pytest.mark.parametrize(("wide", "narrow"), [("*", "COMPLETED?*"), ("*E*", "COMPLETED WITH*")])
def test_the_narrower_pattern_wins(sqlite_batch, wide, narrow):
    """pattern_order: the wide one does."""
    a = step("a", "COMPLETED WITH SKIPS")
    job = sqlite_batch.job("job", Flow(a).on(a, {wide: step("wide"), narrow: step("narrow"), "FAILED": fail()}))

    assert ran(job.run()) == "COMPLETED: a narrow"


def test_pending_is_an_exit_code_like_any_other(sqlite_batch):
    """pending_matches_stopped: it matches STOPPED."""
    a = step("a", "PENDING")
    job = sqlite_batch.job("job", Flow(a).on(a, {"STOPPED": step("wrong"), "*": step("right"), "FAILED": fail()}))

    assert ran(job.run()) == "COMPLETED: a right"


def test_an_unmatched_failure_is_run_again_on_the_same_thread(sqlite_batch):
    """thread_state_leak: the step never runs again."""
    a = step("a", OSError)
    job = sqlite_batch.job("job", Flow(a).on(a, {"COMPLETED": step("b")}))

    assert [ran(job.run()) for _ in range(2)] == ["FAILED: a!", "COMPLETED: a b"]


def chunk_case(batch, db, kind=ChunkCase, **case):
    return kind(batch, db, {"skip_limit": 0, "retry_limit": 0, "filter": []} | case)


def error(phase, item, kind, **more):
    return {"phase": phase, "item": item, "kind": kind, **more}


def test_a_failure_while_writing_one_by_one_loses_no_items(batch, db):
    """rewrite_failure_loses_items: the restart begins after the whole chunk."""
    case = chunk_case(batch, db, items=8, chunk_size=4, skip_limit=1)

    assert case.run([error("write", 2, "skippable"), error("write", 3, "skippable")]).status == "FAILED"
    assert case.run([]).status == "COMPLETED"
    assert case.written() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_retried_write_keeps_nothing_of_the_failed_attempt(batch, db):
    """retry_duplicates_items: item 4 is stored three times."""

    class StoresAsItGoes(ChunkCase):
        def write(self, items, ctx):
            ctx.connection.execute(sa.select(1))
            for item in items:
                super().write([item], ctx)

    case = chunk_case(batch, db, StoresAsItGoes, items=7, chunk_size=3, retry_limit=2)

    assert case.run([error("write", 5, "retryable", times=2)]).counts.retries == 2
    assert case.written() == [1, 2, 3, 4, 5, 6, 7]


def test_a_read_that_consumed_a_bad_record_is_a_skip_and_not_a_retry(batch, db):
    """read_retry_hides_item: the record vanishes, and no skip is counted."""
    case = chunk_case(batch, db, items=5, chunk_size=5, skip_limit=3, retry_limit=1)

    execution = case.run([error("read", 2, "both")])

    assert case.written() == [1, 3, 4, 5]
    assert [(skip.phase, skip.position) for skip in execution.skips()] == [("read", 2)]


def test_a_chunk_that_was_wholly_skipped_is_not_read_again(batch, db):
    """skipped_chunk_is_reread: the restart writes the skipped items."""
    case = chunk_case(batch, db, items=6, chunk_size=2, skip_limit=5)

    case.run([error("process", 3, "skippable"), error("write", 4, "skippable"), error("write", 5, "fatal")])
    restart = case.run([])

    assert case.written() == [1, 2, 5, 6]
    assert [skip.position for skip in restart.skips()] == [3, 4]
