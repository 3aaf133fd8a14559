from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from batch_celery import Tasklet
from batch_celery.repository.schema import units

NOTHING = Tasklet("nothing", lambda ctx: None)


def flaky(failures):
    """A step that fails so many times, and then completes."""
    left = [failures]

    def work(ctx):
        left[0] -= 1
        if left[0] >= 0:
            raise ValueError("not yet")

    return Tasklet("flaky", work)


def errands_in(batch):
    with batch.repository.read() as connection:
        return connection.scalars(
            sa.select(units.c.step_name).where(units.c.kind == "errand").order_by(units.c.id)
        ).all()


def age(batch, column, *conditions, by=timedelta(days=2)):
    """Set a time to one in the past, where it is set."""
    with batch.repository.read() as connection:
        update = column.table.update().where(column.is_not(None), *conditions)
        connection.execute(update.values({column: datetime.now(UTC) - by}))
