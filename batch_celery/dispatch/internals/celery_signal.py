"""The class of Celery's own signals. Its `send` logs what a receiver raises, and goes on to the next one."""

from celery.utils.dispatch import Signal

__all__ = ["Signal"]
