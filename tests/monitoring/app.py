"""A Flask app with Sentry and OpenTelemetry. It writes what they would have sent to a journal in its folder."""

import json
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import flask
import sentry_sdk
from celery import Celery, Task, current_task, exceptions, signals
from celery.worker.request import Request
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.integrations.logging import LoggingIntegration

from batch_celery import Batch, Flow, JobStep, Partitioned, Tasklet
from batch_celery.pipelines import External, Member, Pipeline
from tests.monitoring.journal import PASSWORD, note

web = flask.Flask("shop")


class ForbiddenRequest(Request):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        assert not self.type.startswith("batch.")


class FlaskTask(Task):
    """Flask's recipe, with options that would break a step if they applied to it."""

    autoretry_for = (Exception,)
    default_retry_delay = 0
    acks_late = reject_on_worker_lost = True
    Request = ForbiddenRequest

    def __call__(self, *args, **kwargs):
        with web.app_context():
            flask.g.task = self.name
            try:
                return self.run(*args, **kwargs)
            except KeyError:
                return "swallowed"
            except ZeroDivisionError as error:
                raise self.retry(exc=error) from error

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note("on_failure", task_id=task_id, type=type(exc).__name__)


class Declined(Exception):
    """It cannot be pickled."""

    def __init__(self, card, reason):
        super().__init__(f"card {card} was declined: {reason}")
        self.card, self.lock = card, threading.Lock()


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


def connect():
    try:
        raise OSError(f"no route to postgresql://app:{PASSWORD}@db/one")
    except OSError as error:
        raise ConnectionError("the ledger is down") from error


def throw(kind, *args):
    raise kind(*args)


FAILURES = {
    "plain": lambda: throw(ValueError, "boom"),
    "swallowed": lambda: {}["day"],
    "retried": lambda: 1 / 0,
    "unpicklable": lambda: throw(Declined, 42, "stolen"),
    "frozen": lambda: throw(Frozen, 51),
    "password": connect,
    "source": lambda: throw(TypeError, len("postgresql://app:in-the-source@db/one")),
    "soft": lambda: throw(exceptions.SoftTimeLimitExceeded),
    "memory": lambda: throw(MemoryError),
    "lost": lambda: throw(exceptions.WorkerLostError),
    "retry": lambda: throw(exceptions.Retry),
    "ignore": lambda: throw(exceptions.Ignore),
    "reject": lambda: throw(exceptions.Reject, "no", True),
    "exit": sys.exit,
}


def look(ctx):
    ctx.state["seen"] = [flask.current_app.name, isinstance(current_task._get_current_object(), FlaskTask)]
    with trace.get_tracer("shop").start_as_current_span("query"):
        pass


def fail(ctx):
    FAILURES[ctx.params["how"]]()


def computed():
    return {"task": flask.g.task}


def make(broker, database_url, mode, folder):
    app = Celery("shop", broker=broker, backend=f"file://{folder}/results", set_as_current=False)
    app.conf.update(batch_database_url=database_url, batch_mode=mode)
    batch = Batch(app)
    app.Task = FlaskTask
    child = batch.job("child", Tasklet("look", look))
    parts = Partitioned(Tasklet("part", look), lambda ctx, _: {"a": {}, "b": {}})
    parent = batch.job("parent", Flow(Tasklet("one", look), Tasklet("two", look), parts, JobStep("sub", child)))
    last = batch.job("last", Tasklet("look", look))
    Pipeline(batch, "night", [parent, Member(last, after=parent)])
    batch.job("never", Tasklet("look", look))
    Pipeline(batch, "held", [Member(last, after=External("never"))])
    batch.job("failing", Flow(Tasklet("look", look), Tasklet("fail", fail)))
    url = f"postgresql://app:{PASSWORD}@db/one"
    shards = Partitioned(Tasklet("shard", fail), lambda ctx, _: {url: {}}, aggregate=lambda ctx, partitions: None)
    batch.job("shards", shards)
    batch.job("tick", Tasklet("look", look)).s(computed)

    @app.task(name="follow", shared=False)
    def follow(execution_id):
        note("follow", execution_id=execution_id)
        return execution_id

    return batch


class JournalTransport(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            note("sentry", event=event)


class JournalExporter(SpanExporter):
    def export(self, spans):
        for span in spans:
            note("span", **json.loads(span.to_json()))


def start_sentry():
    integrations = [CeleryIntegration(), LoggingIntegration(event_level="ERROR")]
    options = {"transport": JournalTransport, "integrations": integrations, "auto_enabling_integrations": False}
    sentry_sdk.init("http://key@127.0.0.1/1", **options)


def start_tracing():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(JournalExporter()))
    trace.set_tracer_provider(provider)


if "SHOP" in os.environ:
    settings = json.loads(os.environ["SHOP"])
    batch = make(*settings, Path.cwd())
    app = batch.app
    start_sentry()
    start_tracing()
    if settings[2] == "broker":
        CeleryInstrumentor().instrument()

    @signals.task_failure.connect
    def failed(task_id, exception, einfo, **_):
        types = [kind.__name__ for kind in type(exception).__mro__]
        note("task_failure", task_id=task_id, types=types, card=getattr(exception, "card", None))

    @signals.task_postrun.connect
    def ended(task_id, state, **_):
        note("ended", task_id=task_id, state=state)


if __name__ == "__main__":
    with trace.get_tracer("shop").start_as_current_span("request"):
        match sys.argv[1:]:
            case ["restart", execution_id]:
                execution = batch.execution(int(execution_id)).restart()
            case [method, job, params]:
                execution = getattr(batch.jobs[job], method)(json.loads(params))
    print(execution.id)
