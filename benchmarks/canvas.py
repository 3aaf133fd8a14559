"""Celery's own way to fan out and to run in sequence, tuned in its favour with a deep prefetch."""

import os

from celery import Celery


def make(redis_url):
    app = Celery("canvas", broker=redis_url, backend=redis_url, set_as_current=False)
    app.conf.worker_prefetch_multiplier = 64

    @app.task(name="same", shared=False)
    def same(value):
        return value

    @app.task(name="total", shared=False)
    def total(values):
        return sum(values)

    @app.task(name="increment", shared=False)
    def increment(value):
        return value + 1

    return app


if "BENCH_CANVAS" in os.environ:
    app = make(os.environ["BENCH_CANVAS"])
