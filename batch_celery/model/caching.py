"""A cached property that is safe across a fork."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # Type checkers let only this one stand in for a property.
    from functools import cached_property as cached_property
else:

    class cached_property:
        """Python 3.11's `cached_property` holds one lock for all instances while it computes.

        A pool process that is forked meanwhile inherits the lock without the thread that holds it, and waits for ever.
        """

        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            # Threads that race all get the first value.
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
