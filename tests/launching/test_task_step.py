"""An existing Celery task as a step."""

import subprocess
import sys
import time

import pytest
from celery import chain
from celery.exceptions import Ignore
from kombu import Exchange, Queue

from batch_celery import DefinitionError, Flow, Param, current_step, task_step
from tests.flows.scripted import ran, step


def nothing():
    pass


def stored_options(job):
    (spec,) = job.graph["steps"].values()
    return {key: spec[key] for key in ("queue", "priority", "time_limit", "soft_time_limit") if key in spec}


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

    stored = [stored_options(sqlite_batch.job(str(number), each)) for number, each in enumerate(steps)]
    assert stored == [{"queue": "gpu"}, *({"queue": queue, "time_limit": 5} for queue in ("own", "set", "given"))]


def test_a_route_by_exchange_gives_the_queue_that_is_bound_to_it(sqlite_batch, task):
    media = Exchange("media", "topic")
    queues = [Queue("images", media, "image.#"), Queue("videos", media, "video.#")]
    routes = {"*": {"exchange": "media", "routing_key": "video.encode"}}
    sqlite_batch.app.conf.update(task_queues=queues, task_routes=routes)

    assert stored_options(sqlite_batch.job("job", task_step(task(name="encode")(nothing)))) == {"queue": "videos"}


@pytest.mark.parametrize(("broker", "priority"), [("redis://", 7), ("amqp://", 2)])
def test_a_tasks_priority_keeps_the_meaning_that_it_has_on_its_broker(sqlite_batch, task, broker, priority):
    sqlite_batch.app.conf.update(broker_url=broker, task_routes={"*": {"priority": 2}})

    assert stored_options(sqlite_batch.job("job", task_step(task(name="one")(nothing)))) == {"priority": priority}


LATE = """
from celery import Celery, shared_task, signature, version_info
from batch_celery import Batch, Flow, JobStep, Partitioned, task_step
from batch_celery.pipelines import After, Member, Pipeline

app = Celery("late")
batch = Batch(app)

@shared_task
def shared(): pass
@shared_task(name="named.other")
def named(): pass
@app.task
def own(): pass
@shared_task
def unrelated(): pass

class Listener:
    def before_job(self, ctx): pass

fan = Partitioned(task_step(own), lambda ctx, _: {"p": {}})
flow = Flow(task_step(shared), task_step(named), fan, task_step(signature("late.own"), name="by name"))
job = batch.job("job", flow, listeners=[Listener()])
parent = batch.job("parent", Flow(child := JobStep("child", job)).on(child, {"COMPLETED": task_step(own)}))
Pipeline(batch, "nightly", [job, Member(parent, after=After(job, states="COMPLETED"))])

app.conf.update(broker_url="batch://", task_acks_late=True, task_time_limit=60, task_routes={"*": {"queue": "late"}})

assert parent.run().status == "COMPLETED"
limit = 60 if version_info >= (5, 7) else None  # Older Celerys leave the app's limit to the pool.
assert [(each.acks_late, each.time_limit) for each in (shared, named, own, unrelated)] == [(True, limit)] * 4
queues = {name: step["queue"] for name, step in job.graph["steps"].items()}
assert queues == dict.fromkeys(["shared", "other", "own", "by name", "before_job"], "late"), queues
"""


def test_tasks_and_their_steps_get_the_settings_of_an_app_that_is_configured_later(tmp_path):
    result = subprocess.run([sys.executable, "-c", LATE], cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr


def test_a_signature_of_no_task_is_refused_at_the_launch(sqlite_batch):
    job = sqlite_batch.job("job", task_step(sqlite_batch.app.signature("missing")))

    with pytest.raises(DefinitionError, match="'missing', but there is no such task"):
        job.launch()


def test_what_is_not_one_task_is_refused(task):
    one = task(name="one")(nothing)

    with pytest.raises(DefinitionError, match="Use Flow and Split"):
        task_step(chain(one.s(), one.s()))
    with pytest.raises(DefinitionError, match="use @tasklet"):
        task_step(print)
    with pytest.raises(DefinitionError, match=r"task_step\(task\)"):
        Flow(one)
