import contextlib
import socket
import threading

import pytest

from tests.dispatch.app import make
from tests.support.waiting import wait_until


@pytest.fixture
def start(workers, redis_url, postgres_url):
    """Starts a worker in database mode beside Redis, and returns it with the launching side's batch."""
    with contextlib.closing(make(redis_url, postgres_url)) as batch, batch.app:
        environment = {"TEST_BROKER": redis_url, "TEST_DATABASE": postgres_url}

        def start(env=None, **options):
            return batch, workers.start("tests.dispatch.app", env=environment | (env or {}), **options)

        yield start


@pytest.fixture
def monitor():
    """Gives Celery's own picture of the tasks, built from their events, as Flower's is."""
    stop, threads = threading.Event(), []

    def watch(app):
        state, ready = app.events.State(), threading.Event()

        def receive():
            with app.connection_for_read() as connection:
                receiver = app.events.Receiver(connection, handlers={"*": state.event})
                with receiver.consumer_context(wakeup=False) as (listening, _, _):
                    ready.set()
                    while not stop.is_set():
                        with contextlib.suppress(socket.timeout):
                            listening.drain_events(timeout=0.1)

        threads.append(threading.Thread(target=receive))
        threads[-1].start()
        wait_until(ready.is_set, what="the monitor to connect")
        return state

    yield watch
    stop.set()
    for thread in threads:
        thread.join()
