"""A pool process goes from one short unit to the next by itself. Each must still be a Celery task in every way."""

import os
import signal
import time

import pytest

from batch_celery import Status
from batch_celery.dispatch.continuation.loop import STALE_AFTER
from tests.dispatch.app import journal
from tests.support.proxy import Proxy
from tests.support.traps import Trap
from tests.support.waiting import wait_until


def holding(folder, attempt=1):
    """The process that is inside the step `hold`."""
    return wait_until(lambda: [e[1] for e in journal(folder) if e[0] == "holding" and e[2] == attempt], what="hold")[0]


def states(state):
    return {task.uuid: (task.name, task.state) for task in list(state.tasks.values())}


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_every_step_has_its_own_id_signals_and_events(start, monitor, tmp_path, pool):
    batch, worker = start(pool=pool, args=["-E"])
    state = monitor(batch.app)

    steps = batch.launch("sequence").wait(60).steps

    expected = {step.task_id: (f"sequence.{step.name}", "SUCCESS") for step in steps}
    assert len(expected) == 30
    wait_until(lambda: states(state) == expected, what="every task's events")
    signals = [[["prerun", id, name], ["postrun", id, "SUCCESS"]] for id, (name, _) in expected.items()]
    assert journal(tmp_path) == [entry for pair in signals for entry in pair]
    assert worker.log().count("] received") < 30, "no step was run without the main process"


def test_with_continuation_off_the_main_process_receives_every_unit_as_a_task(start):
    batch, worker = start(env={"BATCH_CONTINUATION": "false"})

    steps = batch.launch("sequence").wait(60).steps
    partitions = batch.launch("fan", {"n": 20}).wait(60).steps["part"].partitions

    units = [*steps, *partitions]
    assert [unit.status for unit in units] == [Status.COMPLETED] * 50
    assert len({unit.task_id for unit in units}) == 50
    assert [worker.log().count(f"[{unit.task_id}] received") for unit in units] == [1] * 50


def test_a_spawned_process_continues_and_tells_the_main_process(start, tmp_path):
    batch, worker = start(env={"TEST_START_METHOD": "spawn"})

    assert batch.launch("sequence").wait(60).status is Status.COMPLETED
    assert worker.log().count("] received") < 30
    execution = batch.launch("held")
    holding(tmp_path)

    (active,) = batch.app.control.inspect([worker.name], timeout=60).active()[worker.name]
    assert active["id"] == execution.steps["hold"].task_id


@pytest.mark.parametrize("job", ["fan", "broker_fan", "broker_fan_with_sql"])
def test_partitions_run_once_each_when_two_processes_take_them(start, monitor, job):
    batch, worker = start(concurrency=2, args=["-E"])
    state = monitor(batch.app)

    execution = batch.launch(job, {"n": 300}).wait(90)

    partitions = execution.steps["part"].partitions
    assert execution.status is Status.COMPLETED
    assert [(each.status, each.attempt) for each in partitions] == [(Status.COMPLETED, 1)] * 300
    assert len({each.task_id for each in partitions}) == 300
    assert worker.log().count("] received") < 300
    expected = {each.task_id: (f"{job}.part", "SUCCESS") for each in partitions}
    wait_until(lambda: states(state).items() >= expected.items(), what="every task's events")


def test_a_failure_belongs_to_the_task_that_failed(start, monitor):
    batch, _ = start(args=["-E"])
    state = monitor(batch.app)

    steps = batch.launch("failing").wait(60).steps

    expected = {s.task_id: (f"failing.{s.name}", "FAILURE" if s.name == "boom" else "SUCCESS") for s in steps}
    wait_until(lambda: states(state) == expected, what="every task's events")
    assert "ValueError: boom" in state.tasks[steps["boom"].task_id].traceback


def test_inspect_and_terminate_see_the_task_that_is_running_now(start, monitor, tmp_path):
    batch, worker = start(args=["-E"])
    state = monitor(batch.app)
    execution = batch.launch("held")
    holding(tmp_path)
    first, held = execution.steps["s0"].task_id, execution.steps["hold"].task_id

    def terminate(task_id):
        return batch.app.control.terminate(task_id, reply=True, limit=1, timeout=60)[0][worker.name]["ok"]

    assert terminate(first) == "terminate: tasks unknown"
    (active,) = batch.app.control.inspect([worker.name], timeout=60).active()[worker.name]
    assert (active["id"], active["name"]) == (held, "held.hold")
    assert terminate(held) == f"terminate: {held}"

    assert execution.wait(60).status is Status.STOPPED
    assert [step.status for step in execution.steps] == [Status.COMPLETED] * 5 + [Status.STOPPED]
    wait_until(lambda: states(state).get(held) == ("held.hold", "REVOKED"), what="the revocation's event")
    assert states(state)[first] == ("held.s0", "SUCCESS")


def test_a_process_that_dies_in_a_later_task_loses_only_that_one(start, tmp_path):
    batch, _ = start(concurrency=2)  # Celery takes seconds to replace a process
    execution = batch.launch("held")

    os.kill(holding(tmp_path), signal.SIGKILL)
    holding(tmp_path, attempt=2)
    (tmp_path / "go").touch()

    assert execution.wait(60).status is Status.COMPLETED
    assert [step.attempt for step in execution.steps] == [1, 1, 1, 1, 1, 2, 1]


def test_a_partition_that_got_no_message_is_taken_over_when_its_process_dies(start, tmp_path):
    batch, worker = start()
    execution = batch.launch("broker_held", {"n": 300})
    pid = holding(tmp_path)

    (active,) = batch.app.control.inspect([worker.name], timeout=60).active()[worker.name]
    assert f"[{active['id']}] received" not in worker.log()
    (held,) = [each for each in execution.steps["part"].partitions if each.task_id == active["id"]]
    os.kill(pid, signal.SIGKILL)
    (tmp_path / "go").touch()

    assert execution.wait(60).status is Status.COMPLETED
    assert [each.id for each in execution.steps["part"].partitions if each.attempt > 1] == [held.id]


def test_a_unit_that_is_claimed_by_the_end_of_the_last_survives_a_lost_answer_and_heeds_a_stop(
    start, postgres_url, tmp_path
):
    checkpoint = b'"sequence":1'

    def is_commit(link, data):
        return b"COMMIT" in data and b"COMMITTED" not in data

    def ran():
        return [tuple(entry[1:]) for entry in journal(tmp_path) if entry[0] == "ran"]

    with Proxy(postgres_url) as proxy:
        batch, _ = start(env={"TEST_DATABASE": proxy.url})
        for job, ending in (("noted_steps", is_commit), ("noted_parts", checkpoint)):
            sprung = proxy.when(ending, "cut", after=checkpoint, lose="answer", skip=5)
            assert batch.launch(job).wait(60).status is Status.COMPLETED  # None of their units is transferable.
            assert sprung.is_set()
        assert sorted(ran(), key=str) == sorted(
            [*((f"s{n}", None) for n in range(12)), *(("part", str(n)) for n in range(12))], key=str
        )

        trap = Trap(tmp_path, "after noted_steps.s3")
        execution = batch.launch("noted_steps", new=True)
        trap.wait()
        held_at = time.monotonic()
        execution.stop()
        wait_until(lambda: time.monotonic() - held_at > STALE_AFTER, what="the claim to be stale")
        trap.release()

        assert execution.wait(60).status is Status.STOPPED
        assert ran()[24:] == [(f"s{n}", None) for n in range(4)]


def test_a_unit_that_was_claimed_ahead_is_given_back_if_the_time_limit_or_a_shutdown_has_come_between(start, tmp_path):
    batch, worker = start(args=["--soft-time-limit=25"])

    def claim_ahead():
        """Hold the process in a `task_postrun`. One that is slow to get there claims nothing, so try until it has."""
        for _ in range(5):
            trap, execution = Trap(tmp_path, "after noted_steps.s0"), batch.launch("noted_steps", new=True)
            trap.wait()
            if execution.steps["s1"].attempt:
                return trap, execution
            trap.release()
            execution.wait(60)
        pytest.fail("No step was claimed ahead.")

    trap, execution = claim_ahead()
    held_at = time.monotonic()
    wait_until(lambda: time.monotonic() - held_at > 1.25, what="5% of the time limit to pass")
    trap.release()

    assert execution.wait(60).status is Status.COMPLETED
    assert worker.log().count(f"[{execution.steps['s1'].task_id}] received") == 1, "it has the whole limit"

    trap, execution = claim_ahead()
    worker.terminate()
    worker.wait_for_log("Warm shutdown")
    held_at = time.monotonic()
    wait_until(lambda: time.monotonic() - held_at > 0.3, what="the claim to be stale")
    trap.release()
    worker.wait()

    assert [each.outcome for each in execution.steps["s1"].attempts] == ["yielded"]
    assert [entry for entry in journal(tmp_path) if entry[0] == "ran"][-1] == ["ran", "s0", None]


def test_a_later_step_keeps_its_own_time_limit(start):
    batch, _ = start()

    error = batch.launch("limited").wait(60).error

    assert (error.type, error.step) == ("TimeLimitExceeded", "hold")


def test_a_step_on_another_queue_is_left_to_that_queues_worker(start):
    batch, near = start()
    _, far = start(args=["-Q", "far"])

    steps = batch.launch("elsewhere").wait(60).steps

    assert [step.node_name for step in steps] == [near.name] * 3 + [far.name]


def test_the_users_own_task_gets_the_only_slot_while_steps_keep_coming(start):
    batch, _ = start()
    execution = batch.launch("endless")
    wait_until(lambda: len(execution.steps) > 10, what="the loop to get going")

    batch.app.send_task("own")

    assert execution.wait(60).status is Status.COMPLETED


def test_max_tasks_per_child_gives_every_step_a_fresh_process(start):
    batch, _ = start(concurrency=6, args=["--max-tasks-per-child=1"])

    steps = batch.launch("failing").wait(90).steps

    assert len({step.pid for step in steps}) == 6
