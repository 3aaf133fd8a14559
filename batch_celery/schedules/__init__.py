"""Launches jobs when they are due, from a cursor in the database. It is an extension: nothing below it knows of it."""

from batch_celery.schedules.backfill import Backfill, BackfillProgress
from batch_celery.schedules.control import Schedules
from batch_celery.schedules.reports import ScheduleReport
from batch_celery.schedules.store.runs import DueRun

__all__ = ["Backfill", "BackfillProgress", "DueRun", "ScheduleReport", "Schedules"]
