from pathlib import Path

from celery import Celery, signals

from batch_celery import Batch, tasklet
from batch_celery.dispatch.internals import celery_app
from tests.support.waiting import wait_until

celery_app.replace_dead_processes_every(0.5)

app = Celery("transport", broker="batch://")
batch = Batch(app)


@signals.heartbeat_sent.connect
def count_heartbeat(**_):
    with open("heartbeats", "a") as file:
        file.write(".")


@tasklet
def hang(ctx):
    Path("hanging").touch()
    wait_until(lambda: False, 120)


@tasklet
def quick(ctx):
    with app.events.default_dispatcher() as dispatcher:
        dispatcher.send("custom-last-words")


batch.job("hang", hang)
batch.job("quick", quick)
