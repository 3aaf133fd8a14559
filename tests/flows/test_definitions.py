"""Mistakes are caught when the job is defined, with the job and the node named."""

import pytest
from celery import Celery

from batch_celery import (
    Batch,
    Chunk,
    Decider,
    DefinitionError,
    Flow,
    FlowStep,
    JobStep,
    Listener,
    Partitioned,
    Retry,
    Skip,
    Split,
    Tasklet,
    end,
    fail,
    stop,
    tasklet,
)
from tests.flows.scripted import decide, step

a, b, c, ask = step("a"), step("b"), step("c"), decide("ask")
both = Split(a, b, name="both")
wrapped = FlowStep("wrapped", a)

BAD_FLOWS = {
    "two steps with one name": (Flow(a, step("a")), "two different steps are named 'a'"),
    "the same, nested": (Flow(a, FlowStep("inner", step("a"))), "two different steps are named 'a'"),
    "the same, in a handler": (Flow(a).on(a, {"*": fail(after=step("a"))}), "two different steps are named 'a'"),
    "a flow named like a step": (Flow(a, Flow(b, name="a")), "named 'a'"),
    "an unreachable sequence": (Flow(a).chain(b, c), "nothing leads to 'b'"),
    "an unreachable table": (Flow(a).on(b, {"COMPLETED": c}), "nothing leads to 'b'"),
    "an unreachable node in a branch": (Split(Flow(a).chain(b), c), "nothing leads to 'b'"),
    "a successor and transitions": (Flow(a, b).on(a, {"ODD": c}), "'a' has both a successor, 'b', and transitions"),
    "two successors": (Flow(a, b).chain(a, c), "'a' is followed by both 'b' and 'c'"),
    "a step twice in a sequence": (Flow(a, b, a), "'a' is twice in one sequence"),
    "a pattern twice": (Flow(a).on(a, {"ODD": b}).on(a, {"ODD": c}), "'a' has two transitions on 'ODD'"),
    "a star that goes on": (Flow(a).on(a, {"*": b}), "'*' on 'a' also matches FAILED"),
    "a star that ends": (Flow(a).on(a, {"*": end()}), "'*' on 'a' also matches FAILED"),
    "a star that stops": (Flow(a).on(a, {"*": stop(restart_at=b)}), "'*' on 'a' also matches FAILED"),
    "a narrower wildcard": (Flow(a).on(a, {"*": fail(), "*ED": b}), "'*ED' on 'a' also matches FAILED"),
    "question marks": (Flow(a).on(a, {"??????": b}), "'??????' on 'a' also matches FAILED"),
    "a star on a split": (Flow(both).on(both, {"*": c}), "'*' on 'both' also matches FAILED"),
    "a decider with no transitions": (Flow(a, ask), "decider 'ask' has no transitions"),
    "a step in two branches": (Split(a, Flow(b, a)), "'a' is in two branches"),
    "the same, after an earlier use": (Flow(a, Split(a, Flow(b, a))), "'a' is in two branches"),
    "the same, through a flow step": (Flow(wrapped, Split(wrapped, a)), "'a' is in two branches"),
    "a listener's name": (step("after_job"), "'after_job' is kept for job listeners"),
}


@pytest.mark.parametrize(("flow", "problem"), BAD_FLOWS.values(), ids=BAD_FLOWS)
def test_a_flow_that_cannot_work_is_refused(sqlite_batch, flow, problem):
    with pytest.raises(DefinitionError) as refusal:
        sqlite_batch.job("nightly", flow)

    assert str(refusal.value).startswith("Job 'nightly': ")
    assert problem in str(refusal.value)
    assert not sqlite_batch.jobs


@pytest.mark.parametrize(
    "table",
    [{"*": fail()}, {"*": b, "FAILED": fail()}, {"*": b, "FAILED": b}, {"*": stop(restart_at=a)}, {"COMPLETED*": b}],
)
def test_a_wildcard_is_accepted_where_it_hides_no_failure(sqlite_batch, table):
    assert "a" in sqlite_batch.job("nightly", Flow(a).on(a, table)).steps


def test_a_wildcard_cannot_swallow_the_code_that_an_inner_flow_fails_with(sqlite_batch):
    inner = Split(c, Flow(a).on(a, {"COMPLETED": end(), "*": fail("BAD INPUT")}))
    for outer in (FlowStep("outer", inner), JobStep("outer", sqlite_batch.job("child", inner))):
        with pytest.raises(DefinitionError, match="on 'outer' also matches BAD INPUT"):
            sqlite_batch.job("careless", Flow(outer).on(outer, {"*": b, "FAILED": fail()}))
        for pattern in ("BAD INPUT", "BAD*"):
            flow = Flow(outer).on(outer, {"*": b, "FAILED": fail(), pattern: end()})
            assert "b" in sqlite_batch.job(f"{type(outer).__name__} {pattern}", flow).steps


async def coroutine(ctx):
    pass


def generator(ctx):
    yield 1


def chunk(**options):
    return Chunk("load", **{"reader": lambda ctx: [], "writer": print} | options)


BAD_PARTS = {
    "@tasklet": lambda: Flow(print),
    "at least one step": lambda: Split(),
    "with parentheses": lambda: Flow(a).on(a, {"*": fail}),
    "belong in .on": lambda: Flow(a, end()),
    "{pattern: target}": lambda: Flow(a).on(a, b),
    "printable text": lambda: step(" a"),
    "must take (ctx)": lambda: Tasklet("a", lambda: None),
    "must take (items, ctx)": lambda: chunk(writer=lambda items: None),
    "must take (item)": lambda: chunk(processor=lambda item, ctx: None),
    "must take (ctx, grid_size)": lambda: Partitioned(a, lambda ctx: {}),
    "asyncio.run": lambda: tasklet(coroutine),
    "would run nothing": lambda: tasklet(generator),
    "name='load'": lambda: tasklet("load"),
    "start_limit of step 'a'": lambda: step("a", start_limit=0),
    "'broker' or 'database'": lambda: step("a", handler="redis"),
    "time_limit of step 'a'": lambda: step("a", time_limit="soon"),
    "Pass an instance": lambda: step("a", listeners=[Listener]),
    "none of the hooks": lambda: step("a", listeners=[object()]),
    "start_limit= would do nothing": lambda: Decider("ask", print, start_limit=1),
    "size of step 'load'": lambda: chunk(size=0),
    "reader=lambda ctx": lambda: chunk(reader=[1, 2]),
    "resume='count'": lambda: chunk(reader=generator),
    "must be a Skip": lambda: chunk(skip=ValueError),
    "limit= or total_limit=": lambda: Skip(ValueError),
    "exception classes": lambda: Retry(OSError()),
    "partitioner=": lambda: Partitioned(Tasklet("a", print)),
    "batch.job()": lambda: JobStep("child", a),
}


@pytest.mark.parametrize("remedy", BAD_PARTS)
def test_a_part_that_cannot_work_is_refused_with_the_remedy(remedy):
    with pytest.raises(DefinitionError) as refusal:
        BAD_PARTS[remedy]()

    assert remedy in str(refusal.value)


def test_a_job_name_is_used_once(sqlite_batch):
    sqlite_batch.job("nightly", a)

    with pytest.raises(DefinitionError, match="already a job named 'nightly'"):
        sqlite_batch.job("nightly", b)


def test_a_child_job_belongs_to_the_same_batch(sqlite_batch):
    foreign = Batch(Celery("other", set_as_current=False)).job("child", a)

    with pytest.raises(DefinitionError, match="Job 'nightly': step 'run' launches 'child', which belongs to another"):
        sqlite_batch.job("nightly", JobStep("run", foreign))
