"""Whether a cursor may launch its next due time, or must wait for an earlier run."""

import sqlalchemy as sa

from batch_celery.schedules.store import runs
from batch_celery.schedules.store.cursors import Cursor
from batch_celery.schedules.store.runs import DueRun


def held_by(connection: sa.Connection, cursor: Cursor) -> DueRun | None:
    """The run that the cursor waits for."""
    rules = cursor.rules
    if rules.range is None and rules.after_previous is None:
        return None
    at_once = 1 if rules.range is None else rules.range.parallel
    if len(running := runs.with_status(connection, cursor, [runs.RUNNING], at_once)) == at_once:
        return running[-1]
    if rules.after_previous != "completed":
        return None
    if rules.range is not None:
        return next(iter(runs.with_status(connection, cursor, [*runs.UNFINISHED, runs.REFUSED], 1)), None)
    last = runs.last(connection, cursor)
    # It may have been restarted since the query above.
    return last if last is not None and last.status in (runs.RUNNING, *runs.UNFINISHED) else None
