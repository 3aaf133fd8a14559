"""The undocumented parts of Celery that dispatch/internals uses. A new version that moves one fails here first."""

import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import closing
from types import SimpleNamespace

import kombu.transport
import pytest
from billiard.einfo import ExceptionInfo
from celery import Celery, version_info
from celery.app.trace import build_tracer
from celery.concurrency import prefork
from celery.exceptions import Terminated
from celery.result import allow_join_result
from celery.worker import state
from kombu.asynchronous import Hub

from batch_celery import Batch
from batch_celery.dispatch import messages, routing
from batch_celery.dispatch.internals import celery_request, celery_task, celery_worker, kombu_event_loop
from tests.support.waiting import wait_until


@pytest.fixture
def worker(tmp_path):
    """A worker that is put together but not started."""
    # Making a worker forbids result.get() in the whole process. allow_join_result undoes that on exit.
    with allow_join_result(), Celery("contract", broker="memory://", set_as_current=False) as app:
        app.conf.update(batch_database_url=f"sqlite:///{tmp_path}/db", task_routes={"*": {"queue": "routed"}})
        Batch(app)
        yield app.WorkController(pool_cls="threads", concurrency=3, queues=["a", "b"], hostname="w@localhost")


@pytest.fixture
def recorded(worker):
    """A request that the worker has received, and the list of the hooks that Celery has since caused to be called."""
    calls, received = [], []

    class Recording(celery_request.HookedRequest):
        def when_started(self):
            calls.append("started")

        def when_failed(self, error):
            calls.append(type(error).__name__)

        def when_timed_out(self, limit):
            calls.append(f"timed out after {limit}")

        def when_revoked(self):
            calls.append("revoked")

    @worker.app.task(name="recorded", Request=Recording, shared=False)
    def task():
        pass

    worker.consumer.on_task_request = received.append
    worker.consumer.update_strategies()
    celery_worker.deliver(worker, {"id": str(uuid.uuid4()), "task": "recorded"}, [], "json", lambda *_: None)
    yield received[0], calls
    state.task_ready(received[0])
    state.revoked.discard(received[0].id)


def failure(error):
    try:
        raise error
    except type(error):
        return ExceptionInfo()


def test_a_worker_tells_its_queues_and_slots(worker):
    assert celery_worker.consumed_queues(worker) == ["a", "b"]
    assert routing.default_queue(worker.app, messages.BROKER_TASK) == "routed"
    assert celery_worker.slots(worker) == 3


def test_a_message_given_to_the_strategy_becomes_a_request_that_can_be_renamed(worker):
    handled = []
    worker.consumer.on_task_request = handled.append
    worker.consumer.update_strategies()
    headers = {"id": "one", "task": messages.POLLED_TASK, "shadow": "job.step", "timelimit": [7, 5]}

    celery_worker.deliver(
        worker, headers, ["repository", "job", 1, 0], "json", lambda *_: handled.append("acknowledged")
    )

    (request,) = handled
    try:
        assert (request.name, request.args, request.time_limits) == ("job.step", ["repository", "job", 1, 0], [7, 5])
        assert celery_request.current() == [request]
        assert celery_worker.reserved_count() == 1
        request.rename("two", "job.next", "()", [2])
        assert state.requests == {"two": request}
        assert (request.info()["name"], request.info()["args"]) == ("job.next", [2])
        request.acknowledge()
        assert handled[-1] == "acknowledged"
    finally:
        state.task_ready(request)


def test_a_callback_runs_before_control_commands(worker):
    calls = []
    celery_worker.before_control_commands(worker, lambda: calls.append("command"))
    (control,) = [step for step in worker.consumer.steps if hasattr(step, "box")]

    control.box.node.handle_message({"method": "ping", "arguments": {}})

    assert calls == ["command"]


@pytest.mark.skipif(version_info < (5, 5), reason="Soft shutdown came with Celery 5.5.")
def test_a_callback_runs_before_a_soft_shutdown(worker):
    calls = []
    celery_worker.before_soft_shutdown(worker, lambda: calls.append("shutdown"))

    worker.wait_for_soft_shutdown()

    assert calls == ["shutdown"]


def test_another_thread_wakes_the_event_loop_even_after_a_lost_connection():
    with closing(Hub()) as hub:
        kombu_event_loop.call_soon(hub, lambda: None)
        next(hub.create_loop())
        hub.reset()
        calls = []
        hub.fire_timers = lambda **_: 0 if calls else 3600  # How long the loop waits, unless it is woken.
        hub.call_later(3600, lambda: None)
        loop = hub.create_loop()
        other = threading.Thread(target=kombu_event_loop.call_soon, args=(hub, lambda: calls.append("called")))
        hub.on_tick.add(lambda: other.ident or other.start())

        wait_until(lambda: next(loop) or calls, what="the callback")


def test_a_tracer_returns_what_the_success_event_needs(recorded):
    with Celery("contract", set_as_current=False) as app:

        @app.task(shared=False, lazy=False)
        def task(number):
            return 6 // number

        trace = build_tracer(task.name, task, app=app)

        assert celery_task.success_of(trace("id", [2], {}))["result"] == "3"
        failed = trace("id", [0], {})
        assert celery_task.success_of(failed) is None

    request, calls = recorded
    request.on_failure(failed[0], return_ok=True)
    assert calls == ["ZeroDivisionError"]


def test_a_request_that_is_revoked_before_it_starts_hears_of_it(recorded):
    request, calls = recorded
    state.revoked.add(request.id)

    assert request.revoked()
    assert calls == ["revoked"]


def test_a_request_that_is_terminated_hears_of_it_once_and_before_the_failure(recorded):
    request, calls = recorded
    request.on_accepted(1234, time.monotonic())

    request.terminate(SimpleNamespace(terminate_job=lambda pid, signum: calls.append(f"kill {pid}")))
    request.on_failure(failure(Terminated(15)))

    assert calls == ["started", "kill 1234", "revoked", "Terminated"]


def test_a_request_hears_of_its_hard_time_limit_only(recorded):
    request, calls = recorded

    request.on_timeout(soft=True, timeout=5)
    request.on_timeout(soft=False, timeout=7)

    assert calls == ["timed out after 7"]


def test_a_signal_can_be_told_from_sys_exit():
    script = f"""
import billiard.common, signal
from batch_celery.dispatch.internals.billiard_process import is_shutdown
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
from batch_celery.dispatch.internals.celery_task import name_of_unbound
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


def test_a_worker_whose_pool_is_not_running_still_has_its_slots():
    worker = SimpleNamespace(pool=prefork.TaskPool(3), concurrency=3)

    assert celery_worker.slots(worker) == 3
