"""DBOS, with a queue that its workers poll every 5 ms. The parent workflow runs in the client."""

import signal
import sys
from contextlib import contextmanager

from dbos import DBOS

POLL = 0.005
QUEUE = "units"


@DBOS.workflow(name="same")
def same(value):
    return value


@DBOS.step(name="increment")
def increment(value):
    return value + 1


@DBOS.workflow(name="fan")
def fan(count):
    handles = [DBOS.enqueue_workflow(QUEUE, same, number) for number in range(count)]
    return sum(handle.get_result(polling_interval_sec=POLL) for handle in handles)


@DBOS.workflow(name="sequence")
def sequence(count):
    """The steps of one workflow stay in one process, which is by far its fastest way."""
    value = 0
    for _ in range(count):
        value = increment(value)
    return value


def launch(url, name, queues):
    config = {"system_database_url": url, "executor_id": name, "application_version": "1"}
    DBOS(config={"name": "bench", "enable_otlp": False, "log_level": "WARNING", **config})
    DBOS.listen_queues(queues)
    DBOS.launch()


@contextmanager
def start(rig):
    with rig.database() as url:
        launch(url, "client", [])
        try:
            DBOS.register_queue(QUEUE, polling_interval_sec=POLL, worker_concurrency=1)
            with rig.two_processes(__name__, url):
                yield sys.modules[__name__]
        finally:
            DBOS.destroy()


if __name__ == "__main__":
    launch(sys.argv[1], sys.argv[2], [QUEUE])
    print("ready", flush=True)
    signal.pause()
