"""Reading the settings from the Celery app and the environment."""

import os

from celery import Celery

from batch_celery.model.settings import Settings

SCHEME = "batch"


def has_broker(app: Celery) -> bool:
    return not str(app.conf.broker_write_url).startswith(f"{SCHEME}://")


def load_settings(app: Celery) -> Settings:
    def lookup(name: str) -> object:
        return os.environ.get(name.upper()) or app.conf.get(name)

    return Settings.load(lookup, has_broker=has_broker(app))


def serializer(app: Celery) -> str:
    """JSON, unless this app's workers refuse it."""
    accepted = {"json", "application/json"} & set(app.conf.accept_content)
    return "json" if accepted else str(app.conf.task_serializer)
