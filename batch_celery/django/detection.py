"""Finds out whether the process is a Django project. Unlike the modules beside it, this one imports no Django."""

from __future__ import annotations

import os
import sys
import weakref
from importlib.util import find_spec
from typing import TYPE_CHECKING

from batch_celery.engine.framework import Framework

if TYPE_CHECKING:
    from batch_celery.dispatch.dispatcher import Dispatcher

dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
"""One for each Batch in this process."""


def install(dispatcher: Dispatcher) -> None:
    # Django's settings cannot be read yet. A project usually makes its Celery app while they are being imported.
    dispatcher.find_framework = find_framework
    dispatchers.add(dispatcher)


def has_settings() -> bool:
    if os.environ.get("DJANGO_SETTINGS_MODULE"):
        return "django" in sys.modules or find_spec("django") is not None
    return "django.conf" in sys.modules and bool(sys.modules["django.conf"].settings.configured)


def is_installed() -> bool:
    """Whether INSTALLED_APPS lists us. This works before django.setup()."""
    if not has_settings():
        return False
    from django.conf import settings

    return any(name.startswith("batch_celery.django") for name in settings.INSTALLED_APPS)


def is_testing() -> bool:
    """Whether setup_test_environment() has been called, as every test runner for Django does."""
    utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(utils, "_TestState", None), "saved_data")


def find_framework() -> Framework:
    if not is_installed():
        return Framework()
    from batch_celery.django.framework import Django

    return Django()
