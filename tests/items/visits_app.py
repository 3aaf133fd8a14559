"""Partitions that all add to the same two customers, on default settings."""

import os

from celery import Celery

from batch_celery import Batch, Chunk, Partitioned
from batch_celery.items import OrmWriter, SqlReader
from tests.items.shop_orm import ORDERS


def visit(order):
    order.status = "seen"
    order.customer.visits += 1
    order.customer.log.append(order.id)
    return order


def build(url):
    app = Celery("visits", broker="batch://", set_as_current=False)
    app.conf.batch_database_url = url
    batch = Batch(app)
    batch.job("visits", Partitioned(Chunk("visit", SqlReader(ORDERS), OrmWriter(), visit), grid_size=6))
    return batch


if "VISITS_URL" in os.environ:
    app = build(os.environ["VISITS_URL"]).app
