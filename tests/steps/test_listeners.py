from types import SimpleNamespace

import pytest

from batch_celery import Flow, FlowStep, JobStep, Listener, Retry, Skip, end, fail
from tests.flows.scripted import ran, step
from tests.steps.ledger import insert, numbers


class Diary(Listener):
    def __init__(self):
        self.entries = []

    def before_job(self, ctx):
        self.entries.append("job")

    def after_job(self, ctx, outcome):
        self.entries.append(f"job {outcome.status} {outcome.error and outcome.error.type}")

    def before_step(self, ctx):
        self.entries.append(ctx.step_name)

    def after_step(self, ctx, outcome):
        self.entries.append(f"{ctx.step_name} {outcome.status}")

    def before_chunk(self, ctx):
        self.entries.append("(")

    def after_chunk(self, ctx):
        self.entries.append(")")

    def on_chunk_error(self, ctx, error):
        self.entries.append(type(error).__name__)

    def on_skip(self, ctx, skipped, item, error):
        self.entries.append(f"skip {item} in {skipped.phase}: {error}")

    def on_retry(self, ctx, error, retry):
        self.entries.append(f"retry {retry}")


def refuse_two(number):
    if number == 2:
        raise ValueError("two")
    return number


def test_every_hook_is_heard_in_order(batch, stored):
    diary = Diary()
    load = numbers(
        5,
        processor=lambda number: refuse_two(number) + 0 // (number - 3),
        size=2,
        skip=Skip(ValueError, limit=1),
        retry=Retry(ValueError, limit=2),
    )

    batch.job("job", Flow(step("a"), load), listeners=[diary]).run()

    assert diary.entries == [
        *("job", "a", "a COMPLETED", "load"),
        *("(", "retry 1", "retry 2", "skip 2 in process: two", ")"),
        *("(", "ZeroDivisionError", "load FAILED", "job FAILED ZeroDivisionError"),
    ]


def test_step_hooks_surround_a_flow_step_and_a_job_step(sqlite_batch):
    diary, child = Diary(), sqlite_batch.job("child", step("inside"))

    sqlite_batch.job("job", FlowStep("outer", JobStep("run", child)), listeners=[diary]).run()

    assert diary.entries == ["job", "outer", "run", "run COMPLETED", "outer COMPLETED", "job COMPLETED None"]


@pytest.mark.parametrize(("outcome", "expected"), [(None, "COMPLETED: a odd"), (OSError, "COMPLETED: a~ odd")])
def test_after_step_replaces_the_exit_code_that_routes(sqlite_batch, outcome, expected):
    a = step("a", outcome, listeners=[SimpleNamespace(after_step=lambda ctx, outcome: "ODD")])

    assert (
        ran(sqlite_batch.job("job", Flow(a).on(a, {"ODD": step("odd"), "COMPLETED": end(), "*": fail()})).run())
        == expected
    )


def test_after_step_cannot_turn_a_failure_into_a_success_by_its_exit_code_alone(sqlite_batch):
    a = step("a", OSError, listeners=[SimpleNamespace(after_step=lambda ctx, outcome: "COMPLETED")])

    assert ran(sqlite_batch.job("job", Flow(a, step("b"))).run()) == "FAILED: a!"


def test_what_on_skip_writes_commits_with_its_chunk(batch, stored):
    listener = SimpleNamespace(on_skip=lambda ctx, skipped, item, error: insert([-item], ctx))

    batch.job("job", numbers(3, processor=refuse_two, skip=Skip(ValueError, limit=1), listeners=[listener])).run()

    assert stored() == [-2, 1, 3]


@pytest.mark.parametrize("hook", ["before_step", "before_chunk", "on_retry", "on_skip", "after_chunk", "after_step"])
def test_a_hook_that_raises_fails_the_step_and_a_restart_loses_nothing(batch, stored, hook):
    errors = [ValueError("the listener broke")]

    def raise_once(*arguments):
        if errors:
            raise errors.pop()

    policies = {"skip": Skip(ValueError, limit=9), "retry": Retry(ValueError, limit=1)}
    job = batch.job(
        "job", numbers(4, processor=refuse_two, size=3, listeners=[SimpleNamespace(**{hook: raise_once})], **policies)
    )

    assert job.run().error.message == "the listener broke"
    done = job.run()
    assert (done.status, stored(), [skip.position for skip in done.skips()]) == ("COMPLETED", [1, 3, 4], [2])


def test_a_broken_before_job_fails_the_job_and_a_broken_after_job_is_only_recorded(sqlite_batch):
    def broken(*arguments):
        raise OSError("mail")

    before = sqlite_batch.job("before", step("a"), listeners=[SimpleNamespace(before_job=broken)]).run()
    after = sqlite_batch.job("after", step("a"), listeners=[SimpleNamespace(after_job=broken)]).run()

    assert (ran(before), before.error.message) == ("FAILED:", "mail")
    assert (ran(after), [error.message for error in after.listener_errors]) == ("COMPLETED: a", ["mail"])
