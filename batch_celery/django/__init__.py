"""Batch jobs in a Django project. Add "batch_celery.django" to INSTALLED_APPS.

Names load on first use, because Django imports this package before any model can be imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {"ModelWriter": "model_writer", "QuerySetReader": "queryset_reader"}

if TYPE_CHECKING:
    from batch_celery.django.model_writer import ModelWriter as ModelWriter
    from batch_celery.django.queryset_reader import QuerySetReader as QuerySetReader
else:
    __all__ = list(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
