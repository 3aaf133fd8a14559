"""The nightly close. The workers launch it themselves, so the app needs no beat."""

import logging
from collections.abc import Container
from datetime import date, datetime, timedelta

from batch_celery import Execution
from batch_celery.signals import job_failed, job_late
from workers.close_day import close_day

log = logging.getLogger(__name__)


class Holidays(Container[date]):
    """Any container of dates will do, such as a calendar of the `holidays` package."""

    def __contains__(self, day: object) -> bool:
        return isinstance(day, date) and (day.month, day.day) in {(1, 1), (5, 1), (12, 25), (12, 26)}


close_day.schedule(
    "0 23 * * 1-5",
    # The day comes from the time that was due, so a night that is made up later closes its own day.
    params=lambda due: {"day": due.date()},
    timezone="Europe/Berlin",
    skip=Holidays(),
    after_previous="completed",
    deadline=timedelta(hours=7),
)


def alert_failed(execution: Execution, **_: object) -> None:
    log.error("The close of %s failed. Later nights wait for execution %s.", execution.params["day"], execution.id)


def alert_late(due: datetime | None, execution: Execution | None, **_: object) -> None:
    log.error("The close that was due at %s is late, and %s.", due, "has begun" if execution else "has not begun")


job_failed.connect(alert_failed, sender=close_day.name)
job_late.connect(alert_late, sender=close_day.name)
