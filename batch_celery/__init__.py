"""Restartable batch jobs for Celery.

Names load on first use, because every `celery` command imports this package to find `celery batch`.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batch_celery.public import *  # noqa: F403
else:

    def __getattr__(name):
        # `from batch_celery import errors` asks here before it looks for a module.
        if name == "__all__" or not (name.startswith("_") or find_spec(f"{__name__}.{name}")):
            public = import_module(f"{__name__}.public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
