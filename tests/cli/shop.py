"""An app whose jobs are in an included module, as a worker finds them."""

from celery import Celery

from batch_celery import Batch

app = Celery("shop", broker="batch://", include=["tests.cli.shop_jobs"])
batch = Batch(app)
