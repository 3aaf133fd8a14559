"""The Celery tasks that run units."""

from batch_celery.dispatch.tasks.unit_task import BrokerTask, PolledTask, TaskDispatcher, register

__all__ = ["BrokerTask", "PolledTask", "TaskDispatcher", "register"]
