"""The one place where schedules learn the time."""

from datetime import datetime

import sqlalchemy as sa

from batch_celery.repository.columns import now


class Clock:
    """The database's clock. `batch_celery.testing` puts its own in its place."""

    runs_by_itself = True
    """If not, workers register no schedule, and whoever moves the clock wakes the cursors."""

    def now(self, connection: sa.Connection) -> datetime:
        return connection.execute(sa.select(now())).scalar_one()
