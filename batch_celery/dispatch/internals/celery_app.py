"""What the test fixtures do to a user's app. Only `batch_celery.testing` imports this."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from unittest import mock

from celery import Celery
from celery.app.utils import Settings, find_app
from celery.concurrency.asynpool import AsynPool

from batch_celery.model.raising import contextmanager

FORKED_POOL = {"worker_pool_start_method": "fork"}
"""The settings that make a worker fork its pool processes. Their names depend on Celery's version."""


def load(name: str) -> Celery:
    """Import the app that `celery -A name` would, and its modules, as a worker does."""
    app = find_app(name)
    app.loader.init_worker()
    app.finalize()
    return app


@contextmanager
def reconfigured(app: Celery, urls: Mapping[str, str | None], settings: Mapping[str, object]) -> Iterator[None]:
    """Give the app other settings for a while, and set aside the connections that it has cached.

    `urls` are the settings that Celery also reads from the environment. These values win, for every app in the process.
    """
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(Settings, **urls))  # type: ignore[call-overload]
        stack.enter_context(uncached(app, "control"))
        stack.enter_context(mock.patch.multiple(app, _pool=None, _backend_cache=None, _local=threading.local()))
        stack.enter_context(mock.patch.object(app.amqp, "_producer_pool", None))
        # A setting has several names if the app uses a namespace. Set the one that Celery looks up first.
        first_names = {app.conf._to_keys(name)[0]: value for name, value in settings.items()}
        stack.enter_context(mock.patch.dict(app.conf.changes, first_names))
        yield


@contextmanager
def uncached(owner: object, cached_property: str) -> Iterator[None]:
    """Have a cached property computed afresh inside the block, and restore its old value afterwards."""
    cache = vars(owner)
    before = cache.pop(cached_property, None)
    try:
        yield
    finally:
        cache.pop(cached_property, None)
        if before is not None:
            cache[cached_property] = before


def replace_dead_processes_every(seconds: float) -> None:
    """For the workers that this process starts. Celery looks for dead pool processes only every five seconds."""
    AsynPool.timers = property(lambda pool: {pool.maintain_pool: seconds})
