"""The undocumented parts of Celery that dispatch/internals.py uses. A new version that moves one fails here first."""

import inspect
import signal
import subprocess
import sys

import kombu.transport
import pytest
from celery import Celery
from celery.app.trace import build_tracer
from celery.worker import state
from celery.worker.request import Request

from batch_celery import Batch
from batch_celery.dispatch import internals, messages, routing


@pytest.fixture
def worker(tmp_path):
    """A worker that is put together but not started."""
    with Celery("contract", broker="memory://", set_as_current=False) as app:
        app.conf.update(batch_database_url=f"sqlite:///{tmp_path}/db", task_routes={"*": {"queue": "routed"}})
        Batch(app)
        yield app.WorkController(pool_cls="threads", concurrency=3, queues=["a", "b"], hostname="w@localhost")


def test_a_worker_tells_its_queues_and_slots(worker):
    assert internals.consumed_queues(worker) == ["a", "b"]
    assert routing.default_queue(worker.app, messages.SENT_TASK) == "routed"
    assert internals.slots(worker) == 3


def test_a_message_given_to_the_strategy_becomes_a_request_that_can_be_renamed(worker):
    handled = []
    worker.consumer.on_task_request = handled.append
    worker.consumer.update_strategies()
    headers = {"id": "one", "task": messages.TAKEN_TASK, "shadow": "job.step", "timelimit": [7, 5]}

    internals.deliver(worker, headers, ["repository", "job", 1, 0], "json", lambda *_: handled.append("acknowledged"))

    (request,) = handled
    try:
        assert (request.name, request.args, request.time_limits) == ("job.step", ["repository", "job", 1, 0], [7, 5])
        assert internals.requests() == [request]
        assert internals.tasks_in_hand() == 1
        internals.rename_request(request, "two", "job.next", "()", [2])
        assert state.requests == {"two": request}
        assert (request.info()["name"], request.info()["args"]) == ("job.next", [2])
        request.acknowledge()
        assert handled[-1] == "acknowledged"
    finally:
        state.task_ready(request)


def test_callbacks_run_before_control_commands_and_before_a_soft_shutdown(worker):
    calls = []
    internals.before_control_commands(worker, lambda: calls.append("command"))
    internals.before_soft_shutdown(worker, lambda: calls.append("shutdown"))
    (control,) = [step for step in worker.consumer.steps if hasattr(step, "box")]

    control.box.node.handle_message({"method": "ping", "arguments": {}})
    worker.wait_for_soft_shutdown()

    assert calls == ["command", "shutdown"]


def test_a_tracer_returns_what_the_success_event_needs():
    with Celery("contract", set_as_current=False) as app:

        @app.task(shared=False, lazy=False)
        def task(number):
            return 6 // number

        trace = build_tracer(task.name, task, app=app)

        assert internals.success_of(trace("id", [2], {}))["result"] == "3"
        failed = trace("id", [0], {})
        assert internals.success_of(failed) is None
        assert isinstance(internals.exception_of(failed[0]), ZeroDivisionError)


def test_a_request_announces_revocations_and_time_limits_through_these_methods():
    assert "self._announce_revoked(" in inspect.getsource(Request.terminate)
    assert "self._announce_revoked(" in inspect.getsource(Request.revoked)
    assert list(inspect.signature(Request.on_timeout).parameters) == ["self", "soft", "timeout"]


def test_a_signal_can_be_told_from_sys_exit():
    script = f"""
import billiard.common, signal
from batch_celery.dispatch.internals import is_shutdown
billiard.common.reset_signals()
print(is_shutdown(SystemExit()))
try:
    signal.raise_signal({int(signal.SIGTERM)})
except SystemExit as error:
    print(is_shutdown(error))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\nTrue\n"


def test_a_task_that_is_yet_to_be_made_tells_its_name_and_stays_unbound():
    script = """
from celery import Celery, shared_task
from batch_celery.dispatch.internals import name_of_unbound
app = Celery("contract")
def one(): pass
tasks = [app.task(one), app.task(name="two")(one), shared_task(one), shared_task(name="three")(one)]
names = [name_of_unbound(task) for task in tasks]
print(app.finalized, app.configured, len(app._tasks), names == [task.name for task in tasks])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert result.stdout == "False False 0 True\n", result.stderr


def test_the_transport_is_found_by_its_scheme():
    assert kombu.transport.get_transport_cls("batch").driver_type == "batch"
