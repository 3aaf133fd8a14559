"""The Batch section of Flower. This file imports neither Flower nor the pages, so other processes pay nothing."""

import sys
from typing import Any

from celery import Celery, signals


def install(app: Celery) -> None:
    """Flower may be imported before the app or after it. Either way it asks the app for its modules as it starts."""
    _hook_if_imported()
    signals.import_modules.connect(_hook_if_imported, sender=app)


def _hook_if_imported(**_: Any) -> None:
    if "flower.app" in sys.modules:
        from batch_celery.flower import hook

        hook.install()
