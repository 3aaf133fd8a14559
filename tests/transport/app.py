from pathlib import Path

from celery import Celery
from celery.concurrency.asynpool import AsynPool

from batch_celery import Batch, tasklet
from tests.support.waiting import wait_until

# Or a pool process that has exited may not be replaced for five seconds.
AsynPool.timers = property(lambda pool: {pool.maintain_pool: 0.5})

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
