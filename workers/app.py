"""The Celery app. With nothing set, it needs no server: no broker, and a SQLite file in the working directory."""

import os

from celery import Celery

from batch_celery import Batch

app = Celery("workers", broker=os.environ.get("CELERY_BROKER_URL") or "batch://")
app.conf.batch_database_url = os.environ.get("BATCH_DATABASE_URL") or "sqlite:///batch.sqlite3"
batch = Batch(app)
