"""A user's app, set up as Django's are, whose every setting names a server that no test may reach."""

import os
from dataclasses import dataclass

from celery import Celery

from batch_celery import Batch, Chunk, Flow, Partitioned, Retry, Skip, tasklet

ADDRESS = os.environ["PRODUCTION"]
REPOSITORY = f"postgresql+psycopg://app:secret@{ADDRESS}/bank"
WAREHOUSE = f"postgresql+psycopg://app:secret@{ADDRESS}/warehouse"


def load_dotenv():
    """As python-dotenv does with override=True."""
    os.environ["BATCH_DATABASE_URL"] = f"postgresql://{ADDRESS}/live"
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
        os.environ[name] = os.environ[f"CELERY_{name}"] = f"redis://{ADDRESS}/1"


load_dotenv()
app = Celery("bank")
app.config_from_object(
    {
        "CELERY_BROKER_URL": f"redis://{ADDRESS}/0",
        "CELERY_BROKER_TRANSPORT": "redis",
        "CELERY_BROKER_PORT": int(ADDRESS.partition(":")[2]),
        "CELERY_RESULT_BACKEND": f"redis://{ADDRESS}/0",
        "CELERY_BATCH_DATABASE_URL": REPOSITORY,
        "CELERY_WORKER_POOL_START_METHOD": "spawn",
    },
    namespace="CELERY",
)
batch = Batch(app)


@app.task
def send_receipt():
    return "sent"


@dataclass
class Day:
    rows: int = 50


def read(ctx):
    return range(ctx.partition.get("first", 0), ctx.partition.get("stop", ctx.params.get("rows", 50)))


def write(items, ctx):
    ctx.connection.exec_driver_sql("INSERT INTO numbers VALUES " + ", ".join(f"({item})" for item in items))


def copying(name, **options):
    return Chunk(name, reader=read, writer=write, resume="count", **options)


@tasklet
def notify(ctx):
    ctx.job_state["task"] = send_receipt.delay().id


@tasklet
def double(ctx):
    ctx.job_state["total"] *= 2


def halves(ctx, grid_size):
    return {"low": {"first": 0, "stop": 25}, "high": {"first": 25, "stop": 50}}


copy = copying("copy", size=10, skip=Skip(Exception, limit=99), retry=Retry(Exception, limit=3))
spread = Partitioned(copying("spread", queue="heavy"), halves)
export = copying("export", database=WAREHOUSE)

nightly = batch.job("nightly", Flow(spread, export), params=Day)
