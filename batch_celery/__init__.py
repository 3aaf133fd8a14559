"""Restartable batch jobs for Celery.

Names load on first use, because every `celery` command imports this package to find `celery batch`.
"""

from typing import TYPE_CHECKING

from batch_celery import lazy

if TYPE_CHECKING:
    from batch_celery.public import *  # noqa: F403
else:
    __getattr__ = lazy.names_of(__name__)
