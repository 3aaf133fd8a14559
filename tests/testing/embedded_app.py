"""As a script: jobs that have to be woken, on the worker that Celery's fixture `celery_worker` starts."""

import sys
import threading

from celery import Celery
from celery.contrib.testing.worker import start_worker

from batch_celery import Batch, ForEach, Limit, Retry, Tasklet, Wait, signals
from batch_celery.runtime.chunk.calls import calls

app = Celery("embedded", broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.02}
batch = Batch(app)
calls.LONG_PAUSE = 0.05
tries, heard = [], threading.Semaphore(0)


def wait_once(ctx):
    if not ctx.state:
        ctx.state["waited"] = True
        return Wait(0.1)
    return None


def fail_once(item, ctx):
    tries.append(ctx.attempt)
    if len(tries) == 1:
        raise TimeoutError


waits = batch.job("waits", Tasklet("wait", wait_once), limits=[Limit(1)])
pauses = batch.job(
    "pauses", ForEach("call", lambda ctx: [1], fail_once, resume="count", retry=Retry(TimeoutError, backoff=1))
)


@signals.job_completed.connect
def hear(**_):
    heard.release()


if __name__ == "__main__":
    app.conf.batch_database_url = sys.argv[1]
    for _ in range(2):
        tries.clear()
        with start_worker(app, perform_ping_check=False):
            runs = [job.launch(new=True) for job in (waits, waits, pauses)]
            assert [run.wait(timeout=30).status for run in runs] == ["COMPLETED"] * 3
            assert all(heard.acquire(timeout=30) for _ in runs)
        assert not [each for each in threading.enumerate() if each.name == "batch-search for work"]
