"""The Celery tasks that run units."""

from batch_celery.dispatch.tasks.unit_task import TaskDispatcher, UnitTask, register

__all__ = ["TaskDispatcher", "UnitTask", "register"]
