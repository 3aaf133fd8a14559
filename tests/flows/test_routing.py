"""What the recorded cases cannot show: handlers, nesting options, shared state and changed definitions."""

import pytest

from batch_celery import (
    AlreadyComplete,
    DefinitionChanged,
    Flow,
    FlowStep,
    JobStep,
    Partitioned,
    Split,
    Status,
    Tasklet,
    decider,
    end,
    fail,
    stop,
    tasklet,
)
from batch_celery.model.interpreter import Walk
from batch_celery.model.position import next_position
from tests.conftest import open_batch
from tests.flows.scripted import ran, step


def test_a_handler_runs_on_every_failure_and_leaves_the_step_restartable(batch):
    heard = []
    load, alert = step("load", OSError, OSError), Tasklet("alert", lambda ctx: heard.append(ctx.previous.error.message))
    job = batch.job("job", Flow(load).on(load, {"COMPLETED": step("z"), "*": fail("BAD LOAD", after=alert)}))

    runs = [job.run() for _ in range(3)]

    assert list(map(ran, runs)) == ["FAILED: load! alert", "FAILED: load! alert", "COMPLETED: load z"]
    assert (runs[0].exit_code, runs[0].error.step, runs[0].error.type) == ("BAD LOAD", "load", "OSError")
    assert heard == ["load broke"] * 2


def test_a_handler_that_fails_does_not_hide_the_first_error(sqlite_batch):
    load = step("load", OSError)
    job = sqlite_batch.job("job", Flow(load).on(load, {"*": fail(after=step("alert", KeyError))}))

    execution = job.run()

    assert (ran(execution), execution.error.type) == ("FAILED: load! alert!", "OSError")


def test_a_step_that_ran_as_a_handler_still_runs_in_its_own_place(sqlite_batch):
    load, unlock = step("load", OSError), step("unlock")
    job = sqlite_batch.job("job", Flow(load).on(load, {"COMPLETED": unlock, "*": fail(after=unlock)}))

    assert [ran(job.run()) for _ in range(2)] == ["FAILED: load! unlock", "COMPLETED: load unlock"]


def test_a_completed_step_is_not_repeated_because_it_later_ran_as_a_handler(sqlite_batch):
    notify, load = step("notify", None, OSError), step("load", OSError)
    job = sqlite_batch.job("job", Flow(notify, load).on(load, {"COMPLETED": end(), "*": fail(after=notify)}))

    assert [ran(job.run()) for _ in range(2)] == ["FAILED: notify load! notify!", "COMPLETED: load"]


def test_two_branches_may_share_a_handler(sqlite_batch):
    alert = step("alert")
    branches = [
        Flow(each).on(each, {"COMPLETED": end(), "*": fail(after=alert)})
        for each in (step("a", OSError), step("b", OSError))
    ]
    job = sqlite_batch.job("job", Split(*branches))

    assert [ran(job.run()) for _ in range(2)] == ["FAILED: a! b! alert alert", "COMPLETED: a b"]


def test_one_stop_under_two_patterns_halts_once(sqlite_batch):
    check, pause = step("check", "ODD", "OLD", allow_start_if_complete=True), stop(restart_at=step("go"))
    job = sqlite_batch.job("job", Flow(check).on(check, {"ODD": pause, "OLD": pause}))

    assert [ran(job.run()) for _ in range(2)] == ["STOPPED: check", "COMPLETED: check go"]


LOOPS = {
    "sequence": lambda a, b, c: Flow(a, b, c),
    "flow step": lambda a, b, c: FlowStep("body", Flow(a, b, c)),
    "split first": lambda a, b, c: Flow(Split(a, b), c),
    "split last": lambda a, b, c: Flow(a, Split(b, c)),
    "long branch": lambda a, b, c: Split(Flow(a, b), c),
}


@pytest.mark.parametrize("shape", LOOPS)
@pytest.mark.parametrize("stops_at", [{1}, {4}, {5}, {6}, {4, 5, 6, 7, 8}], ids=str)
@pytest.mark.slow
def test_a_loop_that_an_operator_stops_does_every_step_once_in_every_pass(sqlite_batch, shape, stops_at):
    done = []

    def work(ctx):
        done.append(ctx.step_name)
        if len(done) in stops_at:
            sqlite_batch.execution(ctx.execution_id).stop()

    body = LOOPS[shape](*(Tasklet(name, work) for name in "abc"))
    more = decider(name="more")(lambda ctx: "YES" if done.count("a") < 3 else "NO")
    job = sqlite_batch.job("job", Flow(body, more).on(more, {"YES": body, "NO": end()}))

    assert [job.run().status for _ in range(len(stops_at) + 1)] == ["STOPPED"] * len(stops_at) + ["COMPLETED"]
    assert [sorted(done[first : first + 3]) for first in range(0, len(done), 3)] == [["a", "b", "c"]] * 3


def test_a_loop_that_loses_its_owner_finishes_that_pass_on_restart(sqlite_batch):
    a, b = step("a"), step("b")
    graph = sqlite_batch.job("job", Flow(a, b).on(b, {"AGAIN": a, "COMPLETED": end()})).graph

    def run(position, *endings):
        walk = Walk(graph, position)
        walk.begin()
        for status, exit_code, lost in endings:
            walk.ended(walk.actions[-1].lane, status, exit_code, lost=lost)
        return [getattr(action, "name", None) or action.status for action in walk.actions]

    first, completed = next_position(None), (Status.COMPLETED, "COMPLETED", False)
    again, lost = (Status.COMPLETED, "AGAIN", False), (Status.FAILED, "FAILED", True)

    assert run(first, completed, again, lost) == ["a", "b", "a", "FAILED"]
    assert run(next_position(first), completed, completed) == ["a", "b", "COMPLETED"]


def test_an_unmatched_exit_code_names_the_step_the_code_and_the_patterns(sqlite_batch):
    a = step("a", "ODD")

    error = sqlite_batch.job("job", Flow(a).on(a, {"COMPLETED": end(), "EVEN": end()})).run().error

    assert error.type == "NoTransition"
    assert all(word in error.message for word in ("'a'", "'ODD'", "'COMPLETED'", "'EVEN'"))


@pytest.mark.parametrize(("answer", "problem"), [(lambda ctx: 1 / 0, "division by zero"), (lambda ctx: True, "True")])
def test_a_broken_decider_fails_the_job_whatever_its_transitions(sqlite_batch, answer, problem):
    ask = decider(name="ask")(answer)

    execution = sqlite_batch.job("job", Flow(ask).on(ask, {"*": step("a")})).run()

    assert (ran(execution), execution.error.step) == ("FAILED:", "ask")
    assert problem in execution.error.message


def test_a_flow_is_a_value_that_many_jobs_can_extend(sqlite_batch):
    last = step("b")
    shared = Flow(step("a"), last)
    longer = sqlite_batch.job("longer", shared.chain(last, step("c")))

    assert ran(longer.run()) == "COMPLETED: a b c"
    assert ran(sqlite_batch.job("plain", shared).run()) == "COMPLETED: a b"


def test_a_restart_passes_hundreds_of_finished_flows(sqlite_batch):
    job = sqlite_batch.job("job", Flow(*(Split(step(f"s{n}")) for n in range(250)), step("z", OSError)))

    assert job.run().status == "FAILED"
    assert ran(job.run()) == "COMPLETED: z"


def test_later_steps_see_what_earlier_executions_left(batch):
    seen = []

    @tasklet
    def count(ctx):
        ctx.state["rows"], ctx.job_state["total"] = 3, 30
        return "COMPLETED QUIETLY"

    @tasklet
    def report(ctx):
        seen.append((ctx.previous.name, ctx.steps["count"].exit_code, ctx.steps["count"].state, dict(ctx.job_state)))

    job = batch.job("job", Flow(count, step("flaky", OSError), report))

    assert [ran(job.run()) for _ in range(2)] == ["FAILED: count flaky!", "COMPLETED: flaky report"]
    assert seen == [("flaky", "COMPLETED QUIETLY", {"rows": 3}, {"total": 30})]


def setter(name, key, value):
    return Tasklet(name, lambda ctx: ctx.job_state.update({key: value}))


def test_branches_merge_their_own_keys_and_equal_values(batch):
    split = Split(setter("a", "x", 1), setter("b", "y", 2), setter("c", "x", 1))

    assert batch.job("job", Flow(split, setter("z", "y", 3))).run().job_state == {"x": 1, "y": 3}


def test_branches_that_disagree_about_a_key_fail_the_job(batch):
    error = batch.job("job", Split(setter("a", "x", 1), setter("b", "x", 2))).run().error

    assert error.type == "StateConflict"
    assert all(word in error.message for word in ("'a'", "'b'", "'x'"))


def test_a_partition_only_reads_job_state(sqlite_batch):
    work = Partitioned(setter("work", "x", 1), lambda ctx, size: {"p": {}})

    assert "partitions only read it" in sqlite_batch.job("job", work).run().error.message


def test_a_restart_meets_the_same_child_whatever_the_extractor_says_by_then(batch):
    days = iter(["monday", "tuesday"])
    child = batch.job("child", Flow(step("a"), step("b", OSError)))
    parent = batch.job("parent", JobStep("run", child, params=lambda ctx: {"day": next(days), "of": ctx.params.shop}))

    first, second = (batch.execution(parent.run({"shop": 7}).steps["run"].child_id) for _ in range(2))

    assert (ran(first), ran(second)) == ("FAILED: a b!", "COMPLETED: b")
    assert second.params == {"day": "monday", "of": 7}


def test_a_job_step_adopts_a_child_that_was_completed_by_hand(batch):
    parent = batch.job("parent", Flow(JobStep("run", batch.job("child", step("a", OSError))), step("z")))
    failed = parent.run()

    by_hand = batch.execution(failed.steps["run"].child_id).restart(here=True)
    restart = parent.run()

    assert (ran(restart), restart.steps["run"].child_id) == ("COMPLETED: run z", by_hand.id)


def test_a_job_step_does_not_take_someone_elses_completed_child_for_its_own(sqlite_batch):
    child = sqlite_batch.job("child", step("a"))
    child.run()

    execution = sqlite_batch.job("parent", JobStep("run", child)).run()

    assert (ran(execution), execution.error.type) == ("FAILED: run!", AlreadyComplete.__name__)


def test_a_restart_takes_mended_code_and_new_steps(sqlite_url):
    with open_batch(sqlite_url) as before, open_batch(sqlite_url) as after:
        before.job("job", Flow(step("a"), step("b", OSError))).run()

        assert ran(after.job("job", Flow(step("a"), step("b"), step("c"))).run()) == "COMPLETED: b c"


@pytest.mark.parametrize("changed", [step("renamed"), FlowStep("b", step("inner"))], ids=["name", "kind"])
def test_a_restart_refuses_a_definition_that_would_misread_the_history(sqlite_url, changed):
    with open_batch(sqlite_url) as before, open_batch(sqlite_url) as after:
        failed = before.job("job", Flow(step("a"), step("b", OSError))).run()

        with pytest.raises(DefinitionChanged, match=r"step 'b'.*Put the step back"):
            after.job("job", Flow(step("a"), changed)).run()
        assert after.executions()[0].id == failed.id
