"""Repositories and workers that outlive one test, for fixtures of a wider scope."""

from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch
from tests.support.workers import Workers

SERVERS = {"postgresql": "postgres", "mysql": "mariadb"}


@dataclass
class Site:
    batch: Batch
    db: sa.Engine
    folder: Path
    env: dict
    """What another process needs in order to join."""
    workers: Workers


@contextmanager
def empty_database(request, kind, folder):
    if kind == "sqlite":
        yield f"sqlite:///{folder / 'test.sqlite3'}"
        return
    server = request.getfixturevalue(SERVERS[kind])
    url = server.start().create_database()
    yield url
    server.start().drop_database(url)


@contextmanager
def open_site(request, database, broker="batch", **settings):
    """An empty repository on `database`. `broker` is "redis" or "batch"."""
    folder = request.getfixturevalue("tmp_path_factory").mktemp("site")
    broker_url = request.getfixturevalue("redis_server").start().create_database() if broker == "redis" else "batch://"
    with empty_database(request, database, folder) as url, Celery("test", set_as_current=False) as app:
        settings = {"database_url": url, "poll_interval": 0.02} | settings
        app.conf.update({f"batch_{name}": value for name, value in settings.items()}, broker_url=broker_url)
        env = {f"BATCH_{name.upper()}": str(value) for name, value in settings.items()}
        db = sa.create_engine(url)
        with closing(Batch(app)) as batch, Workers(folder) as workers:
            yield Site(batch, db, folder, env | {"CELERY_BROKER_URL": broker_url}, workers)
        db.dispose()
