"""The Batch section of Flower. This file imports neither Flower nor the pages, so other processes pay nothing."""

import sys

from celery import Celery, signals


def install(app: Celery) -> None:
    """Attach the section now if Flower is imported, and otherwise when a starting Flower imports the app's modules."""
    _hook_if_imported()
    signals.import_modules.connect(_hook_if_imported, sender=app)


def _hook_if_imported(**_: object) -> None:
    if "flower.app" in sys.modules:
        from batch_celery.flower import hook

        hook.install()
