"""An app whose jobs are in an included module, as a worker finds them."""

from pathlib import Path

from celery import Celery

from batch_celery import Batch

app = Celery("shop", broker="batch://", include=["tests.cli.shop_jobs"])
app.conf.worker_send_task_events = Path("send-events").exists()
batch = Batch(app)
