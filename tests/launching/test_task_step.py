"""An existing Celery task as a step."""

import time

import pytest
from celery import chain
from celery.exceptions import Ignore

from batch_celery import DefinitionError, Flow, Param, current_step, task_step
from tests.flows.scripted import ran, step


def nothing():
    pass


@pytest.fixture
def task(sqlite_batch):
    return lambda **options: sqlite_batch.app.task(shared=False, **options)


def test_a_task_gets_its_arguments_and_leaves_its_result(sqlite_batch, task):
    @task()
    def add(x, y):
        return x + y

    first = task_step(add, [Param("x")], {"y": 1})
    second = task_step(add.s(10), [lambda ctx: ctx.previous.state["result"]], name="again")

    execution = sqlite_batch.job("job", Flow(first, second)).run({"x": 2})

    assert [(each.name, each.state["result"]) for each in execution.steps] == [("add", 3), ("again", 13)]


@pytest.mark.parametrize("error", [KeyError, Ignore])
def test_a_task_that_does_not_succeed_fails_its_step(sqlite_batch, task, error):
    errors = [error()]

    @task()
    def send():
        if errors:
            raise errors.pop()
        return object()

    job = sqlite_batch.job("job", Flow(task_step(send), step("z")))

    assert [ran(job.run()) for _ in range(2)] == ["FAILED: send!", "COMPLETED: send z"]


def test_a_task_retries_with_the_pauses_and_the_limit_that_it_asks_for(sqlite_batch, task):
    moments = []

    @task(autoretry_for=(OSError,), max_retries=2, default_retry_delay=0.05)
    def send():
        moments.append(time.time())
        raise OSError("mail is down")

    assert sqlite_batch.job("job", task_step(send)).run().error.message == "mail is down"
    assert len(moments) == 3
    assert moments[2] - moments[0] >= 0.1


def test_a_stop_ends_the_pause_before_a_retry(sqlite_batch, task):
    @task(bind=True)
    def send(self):
        if current_step().execution_id == 1:
            sqlite_batch.execution(1).stop()
            raise self.retry(countdown=3600)

    job = sqlite_batch.job("job", task_step(send))

    assert [ran(job.run()) for _ in range(2)] == ["STOPPED: send^", "COMPLETED: send"]


@pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")
def test_the_step_goes_where_the_task_would_have_gone(sqlite_batch, task):
    sqlite_batch.app.conf.update(task_routes={"gpu.*": {"queue": "gpu"}}, task_time_limit=60)
    routed, own = task(name="gpu.render")(nothing), task(name="gpu.own", queue="own", time_limit=5)(nothing)

    steps = [task_step(routed), task_step(own), task_step(own.s().set(queue="set")), task_step(own, queue="given")]

    assert [(each.queue, each.time_limit) for each in steps] == [("gpu", None), ("own", 5), ("set", 5), ("given", 5)]


def test_what_is_not_one_task_is_refused(task):
    one = task(name="one")(nothing)

    with pytest.raises(DefinitionError, match="Use Flow and Split"):
        task_step(chain(one.s(), one.s()))
    with pytest.raises(DefinitionError, match="use @tasklet"):
        task_step(print)
    with pytest.raises(DefinitionError, match=r"task_step\(task\)"):
        Flow(one)
