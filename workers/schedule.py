"""What `celery -A workers beat` launches."""

from datetime import date

from celery.schedules import crontab

from workers.app import app
from workers.reconcile.job import last_business_day, reconcile


def closed_day() -> dict[str, date]:
    return {"day": last_business_day()}


# The day identifies the instance, so a launch that is sent twice runs once.
app.add_periodic_task(crontab(hour=2, minute=0, day_of_week="tue-sat"), reconcile.s(closed_day), name="reconcile")
