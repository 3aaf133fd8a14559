import contextlib
import threading

import pytest

from tests.support.waiting import wait_until


@pytest.fixture
def monitor():
    """`with monitor(app) as events` collects events in a list, as Flower would receive them."""

    @contextlib.contextmanager
    def attach(app, routing_key="#"):
        events, ready = [], threading.Event()
        with app.connection_for_read() as connection:
            receiver = app.events.Receiver(connection, handlers={"*": events.append}, routing_key=routing_key)
            # The wake-up is a command, and returns once the monitor is announced.
            receiver.on_consume_ready = lambda *_, **__: (receiver.wakeup_workers(), ready.set())
            thread = threading.Thread(target=lambda: list(receiver.consume(safety_interval=0.05)))
            thread.start()
            try:
                wait_until(ready.is_set, what="the monitor to attach")
                yield events
            finally:
                receiver.should_stop = True
                thread.join()

    return attach
