from pathlib import Path

from celery import Celery

from batch_celery import Batch, tasklet
from tests.support.waiting import wait_until

app = Celery("transport", broker="batch://")
batch = Batch(app)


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
