"""The app's base Task class around the steps of `job.run`, and around a launch with no broker."""

import contextlib
import threading

import flask
import pytest
from celery import Celery, Task

from batch_celery import Batch, Flow, Tasklet

web = flask.Flask("shop")


class FlaskTask(Task):
    def __call__(self, *args, **kwargs):
        with web.app_context():
            return super().__call__(*args, **kwargs)


@pytest.fixture
def job_under(sqlite_batch):
    def make(base, work):
        sqlite_batch.app.Task = base
        return sqlite_batch.job("job", Tasklet("work", work))

    return make


@pytest.mark.parametrize("when", ["task_cls", "before", "after", "after finalizing"])
def test_the_base_task_applies_however_it_is_set(sqlite_url, when):
    app = Celery("shop", broker="batch://", set_as_current=False, task_cls=FlaskTask if when == "task_cls" else None)
    app.conf.batch_database_url = sqlite_url
    if when == "before":
        app.Task = FlaskTask
    with app, contextlib.closing(Batch(app)) as batch:
        job = batch.job("job", Tasklet("look", lambda ctx: flask.current_app.name))
        if when == "after finalizing":
            app.finalize()
        if when.startswith("after"):
            app.Task = FlaskTask

        assert job.run().steps["look"].exit_code == "shop"


def test_its_hooks_are_called_once_each_and_cannot_change_the_outcome(sqlite_batch):
    calls = []

    class Hooked(Task):
        def before_start(self, task_id, args, kwargs):
            calls.append(self.request.shadow)

        def on_success(self, retval, task_id, args, kwargs):
            calls.append(retval["status"])
            raise OSError("the metrics are down")

        def on_failure(self, exc, task_id, args, kwargs, einfo):
            calls.append(einfo.type)
            self.retry()

        def after_return(self, status, retval, task_id, args, kwargs, einfo):
            calls.append(status)

    sqlite_batch.app.Task = Hooked
    job = sqlite_batch.job("job", Flow(Tasklet("a", lambda ctx: None), Tasklet("b", lambda ctx: 1 / 0)))

    assert job.run().error.type == "ZeroDivisionError"
    assert calls == ["job.a", "COMPLETED", "SUCCESS", "job.b", ZeroDivisionError, "FAILURE"]


def test_a_base_task_that_repeats_its_call_does_not_repeat_the_step(job_under):
    calls = []

    class Repeating(Task):
        def __call__(self, *args, **kwargs):
            for _ in range(3):
                with contextlib.suppress(Exception):
                    self.run(*args, **kwargs)

    execution = job_under(Repeating, lambda ctx: calls.append(1) or 1 / 0).run()

    assert (execution.error.type, calls) == ("ZeroDivisionError", [1])


def in_a_thread(task):
    errors = []

    def run():
        try:
            task.run()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    raise errors[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda task: {}["tenant"], "KeyError: 'tenant'"),
        (lambda task: None, "without calling self.run"),
        (lambda task: task.retry(exc=OSError("locked")), "OSError: locked"),
        (in_a_thread, "in another thread"),
    ],
)
def test_a_base_task_that_does_not_run_the_step_fails_it_and_a_restart_runs_it(job_under, call, message):
    calls = []
    job = job_under(type("Refusing", (Task,), {"__call__": lambda task, *_: call(task)}), calls.append)

    assert message in str(job.run().error)
    assert calls == []

    job.batch.app.Task = Task
    assert (job.run().status, len(calls)) == ("COMPLETED", 1)


def test_an_error_of_the_base_task_after_the_steps_commit_is_logged(job_under, caplog):
    class Untidy(Task):
        def __call__(self, *args, **kwargs):
            self.run(*args, **kwargs)
            raise OSError("cannot clean up")

    assert job_under(Untidy, lambda ctx: None).run().status == "COMPLETED"
    assert [(each.levelname, each.exc_info[0]) for each in caplog.records] == [("ERROR", OSError)]


def test_with_no_broker_a_launch_runs_under_the_base_task_which_cannot_hide_its_error(job_under):
    names = []

    class Swallowing(Task):
        def __call__(self, *args, **kwargs):
            names.append(self.name)
            with contextlib.suppress(Exception):
                self.run(*args, **kwargs)

    job = job_under(Swallowing, lambda ctx: None)

    assert job.s().delay().get() == job.batch.executions()[0].id
    with pytest.raises(LookupError, match="no job named 'other'"):
        job.batch.app.tasks["batch.launch"].delay(job="other")
    assert names == ["batch.launch"] * 2
