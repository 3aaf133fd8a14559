"""Celery's chord and chain on Redis, with a deep prefetch."""

import os
import time
from contextlib import contextmanager

from celery import Celery, chain, chord
from celery.states import READY_STATES

from tests.support.waiting import wait_until
from tests.support.workers import Workers

POLL = 0.005


class Canvas:
    def __init__(self, redis_url):
        self.app = app = Celery("canvas", broker=redis_url, backend=redis_url, set_as_current=False)
        app.conf.worker_prefetch_multiplier = 64
        self.same = app.task(name="same", shared=False)(same)
        self.total = app.task(name="total", shared=False)(total)
        self.increment = app.task(name="increment", shared=False)(increment)

    def fan(self, count):
        return self._polled(self.start_fan(count))

    def start_fan(self, count):
        return chord([self.same.s(number) for number in range(count)])(self.total.s())

    def sequence(self, count):
        steps = chain(self.increment.s(0), *(self.increment.s() for _ in range(count - 1)))
        return self._polled(steps.delay())

    def _polled(self, result):
        """`get()` asks about every earlier task again and again, which can take longer than the tasks themselves."""
        while (meta := self.app.backend.get_task_meta(result.id))["status"] not in READY_STATES:
            time.sleep(POLL)
        return meta["result"]


def same(value):
    return value


def total(values):
    return sum(values)


def increment(value):
    return value + 1


@contextmanager
def start(rig, is_remote=False):
    url = rig.reach(rig.redis.create_database(), is_remote)
    canvas = Canvas(url)
    with canvas.app, Workers(rig.folder) as workers:
        for _ in range(2):
            options = ["--loglevel=WARNING", "--without-heartbeat"]
            workers.start(__name__, env={"BENCH_CANVAS": url}, args=options, wait=False)
        wait_until(lambda: len(canvas.app.control.ping(timeout=0.5)) == 2, 120, "both workers")
        yield canvas


if "BENCH_CANVAS" in os.environ:
    app = Canvas(os.environ["BENCH_CANVAS"]).app
