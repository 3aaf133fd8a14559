"""Reading the settings from the Celery app and the environment."""

import os
from dataclasses import replace
from typing import Any

from celery import Celery

from batch_celery.engine.framework import Framework
from batch_celery.model.settings import Settings

SCHEME = "batch"


def has_broker(app: Celery) -> bool:
    return not str(app.conf.broker_write_url).startswith(f"{SCHEME}://")


def setting(app: Celery, name: str) -> Any:
    return os.environ.get(name.upper()) or app.conf.get(name)


def load_settings(app: Celery, framework: Framework) -> Settings:
    def lookup(name: str) -> object:
        value = setting(app, name)
        return framework.repository_url(value) if name == "batch_database_url" else value

    settings = Settings.load(lookup, has_broker=has_broker(app))
    # Zero means that workers prefetch without limit.
    return replace(
        settings,
        timezone=app.timezone,
        prefetch_multiplier=int(app.conf.worker_prefetch_multiplier or settings.prefetch_multiplier),
    )


def serializer(app: Celery) -> str:
    """JSON, unless this app's workers refuse it."""
    accepted = {"json", "application/json"} & set(app.conf.accept_content)
    return "json" if accepted else str(app.conf.task_serializer)
