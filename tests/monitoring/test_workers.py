"""What Flask, Sentry, OpenTelemetry and Celery's signals see of jobs on a real worker."""

import json

import pytest
from celery import chain, chord

from batch_celery import AlreadyComplete
from tests.monitoring.journal import PASSWORD
from tests.support.waiting import wait_until

in_one_mode = pytest.mark.parametrize("shop", ["broker"], indirect=True)


def events_of(shop, task_id):
    return [e["event"] for e in shop.seen("sentry") if e["event"].get("tags", {}).get("celery_task_id") == task_id]


def spans_of(shop, execution, count):
    """The spans of the trace that an execution was launched in, once `count` of them are the library's."""

    def found():
        spans = shop.seen("span")
        launches = [s for s in spans if s["name"].startswith("launch ")]
        ids = [s["context"]["trace_id"] for s in launches if s["attributes"]["batch.execution_id"] == execution.id]
        spans = [span for span in spans if [span["context"]["trace_id"]] == ids]
        return sum("batch.job_name" in span["attributes"] for span in spans) >= count and spans

    return wait_until(found, what=f"{count} spans")


def test_steps_run_in_the_context_that_the_base_task_sets_up(shop):
    execution = shop.batch.launch("parent", new=True).wait(60)

    assert execution.status == "COMPLETED"
    steps = [execution.steps["one"], execution.steps["two"], *execution.steps["part"].partitions]
    assert [step.state["seen"] for step in steps] == [["shop", True]] * 4


def test_a_failed_step_is_one_failure_with_its_own_exception(shop):
    check_failure(shop, "plain", "ValueError", "ValueError")


@in_one_mode
@pytest.mark.parametrize(
    ("how", "stored", "raised"),
    [
        ("swallowed", "KeyError", "KeyError"),
        ("retried", "ZeroDivisionError", "ZeroDivisionError"),
        ("unpicklable", "Declined", "Declined"),
        ("frozen", "Frozen", "Frozen"),
        ("password", "ConnectionError", "ConnectionError"),
        ("source", "TypeError", "TypeError"),
        ("soft", "SoftTimeLimitExceeded", "SoftTimeLimitExceeded"),
        ("memory", "MemoryError", "MemoryError"),
        ("lost", "WorkerLostError", "WorkerLostError"),
        ("retry", "Retry", "StepFailed"),
        ("ignore", "Ignore", "StepFailed"),
        ("reject", "Reject", "StepFailed"),
        ("exit", "SystemExit", "StepFailed"),
    ],
)
def test_no_exception_of_a_step_misleads_celery_or_the_base_task(shop, how, stored, raised):
    check_failure(shop, how, stored, raised)


def check_failure(shop, how, stored, raised):
    events_before = len(shop.seen("sentry"))

    execution = shop.batch.launch("failing", {"how": how}, new=True).wait(60)

    task_id = execution.steps["fail"].task_id
    assert (execution.error.type, shop.has_ended(task_id)) == (stored, "FAILURE")
    (failure,) = shop.seen("task_failure", task_id=task_id)
    assert (failure["types"][0], failure["card"]) == (raised, 42 if how == "unpicklable" else None)
    assert [each["type"] for each in shop.seen("on_failure", task_id=task_id)] == [raised]
    (event,) = events_of(shop, task_id)
    assert len(shop.seen("sentry")) == events_before + 1
    chain_of_errors = event["exception"]["values"]
    assert chain_of_errors[-1]["type"] == raised
    (own,) = [each for each in chain_of_errors if each["type"] == stored]
    assert "fail" in [frame["function"] for frame in own["stacktrace"]["frames"]]
    assert "was cut off" not in shop.worker.log()


@pytest.mark.parametrize("how", ["password", "source"])
def test_a_failed_partition_is_one_event_and_shows_no_password(shop, monitor, how):
    state, events_before = monitor(shop.batch.app), len(shop.seen("sentry"))

    execution = shop.batch.launch("shards", {"how": how, "url": f"mysql://app:{PASSWORD}@db"}, new=True).wait(60)

    step = execution.steps["shard"]
    assert (step.status, shop.has_ended(step.task_id)) == ("FAILED", "SUCCESS")
    task_id = step.partitions[0].task_id
    task = wait_until(lambda: (t := state.tasks.get(task_id)) and t.exception and t, what="the task's failure")
    assert task.exception == {"password": "ConnectionError('the ledger is down')", "source": "TypeError('37')"}[how]
    assert "in fail" in task.traceback
    assert len(shop.seen("sentry")) == events_before + 1
    assert PASSWORD not in task.traceback + shop.worker.log() + json.dumps(
        [events_of(shop, task_id), shop.seen("span")]
    )
    assert "in-the-source" not in task.traceback + shop.worker.log()


@in_one_mode
def test_under_job_run_a_failure_is_one_event_with_its_own_exception(shop):
    events_before = len(shop.seen("sentry"))

    execution = shop.request("run", "shards", json.dumps({"how": "password", "url": f"mysql://app:{PASSWORD}@db"}))

    (found,) = shop.seen("sentry")[events_before:]
    assert [each["type"] for each in found["event"]["exception"]["values"]] == ["OSError", "ConnectionError"]
    assert PASSWORD not in json.dumps(found["event"] | {"extra": "Sentry puts sys.argv here"})
    assert "shards.shard" in {span["name"] for span in spans_of(shop, execution, 4)}


@in_one_mode
def test_the_launch_task_runs_under_the_base_task(shop):
    kwargs = {"job": "tick", "computed": "tests.monitoring.app.computed#0"}

    execution_id = shop.batch.app.send_task("batch.launch", kwargs=kwargs).get(60, interval=0.02)

    assert shop.batch.execution(execution_id).params == {"task": "batch.launch"}


@in_one_mode
def test_a_refused_tick_is_no_error_and_its_chain_does_not_run_again(shop):
    tick, follow = shop.batch.jobs["tick"].s({"day": 1}), shop.batch.app.signature("follow")
    first = chain(tick.clone(), follow.clone()).delay().get(60, interval=0.02)
    shop.batch.execution(first).wait(60)
    before = shop.seen("sentry"), shop.seen("task_failure"), shop.seen("on_failure")

    alone = tick.clone().apply_async(link=follow.clone())
    chained = chain(tick.clone(), follow.clone()).delay()

    assert alone.get(60, interval=0.02) == first
    with pytest.raises(AlreadyComplete):
        chained.get(60, interval=0.02)
    assert shop.has_ended(chained.parent.id) == "SUCCESS"
    # A chord's body gets the ids of all its executions, whoever launched them.
    assert chord([tick.clone()], follow.clone()).delay().get(60, interval=0.02) == [first]
    assert shop.seen("follow") == [{"execution_id": first}, {"execution_id": [first]}]
    assert (shop.seen("sentry"), shop.seen("task_failure"), shop.seen("on_failure")) == before
    assert "Nothing was launched. Job 'tick' with day=1 has already completed" in shop.worker.log()


def test_a_launch_and_all_that_it_leads_to_form_one_trace(shop):
    run = shop.request("launch", "night", '{"day": 1}').wait(60)

    assert run.status == "COMPLETED"
    names = {"request", "launch night", "night.pipeline", "launch parent", "parent.one", "parent.two", "parent.part"}
    names |= {"parent.sub", "launch child", "child.look", "launch last", "last.look"}
    wait_until(lambda: names <= {span["name"] for span in spans_of(shop, run, 1)}, what="every span")
    spans = spans_of(shop, run, 1)
    by_id = {span["context"]["span_id"]: span for span in spans}
    parents = [by_id[span["parent_id"]] for span in spans if span["name"] == "query"]
    assert sorted((span["name"], span["attributes"].get("batch.partition_name", "")) for span in parents) == [
        ("child.look", ""),
        ("last.look", ""),
        ("parent.one", ""),
        ("parent.part", "a"),
        ("parent.part", "b"),
        ("parent.two", ""),
    ]


@in_one_mode
def test_a_member_that_an_operator_lets_go_stays_in_its_pipelines_trace(shop):
    run = shop.batch.launch("held", {"day": 2})
    wait_until(lambda: run.members, what="the pipeline to open")

    run.ignore("last", "never").wait(60)

    wait_until(lambda: "last.look" in {span["name"] for span in spans_of(shop, run, 1)}, what="the member's span")


@in_one_mode
def test_a_failed_steps_span_has_its_error_and_a_restart_is_in_its_launchers_trace(shop):
    failed = shop.batch.launch("failing", {"how": "password"}, new=True).wait(60)  # This process does not trace.
    restart = shop.request("restart", str(failed.id)).wait(60)

    first, second = (
        {span["name"]: span for span in spans_of(shop, each, count)} for each, count in [(failed, 3), (restart, 2)]
    )
    assert {"launch failing", "failing.look", "failing.fail"} <= first.keys() and "request" not in first
    assert {"request", "launch failing", "failing.fail"} <= second.keys() and "failing.look" not in second
    statuses = [first[name]["status"]["status_code"] for name in ("failing.look", "failing.fail")]
    assert statuses == ["UNSET", "ERROR"]
    (event,) = first["failing.fail"]["events"]
    assert event["attributes"]["exception.type"] == "ConnectionError"
    assert "postgresql://app:***@db/one" in event["attributes"]["exception.stacktrace"]
