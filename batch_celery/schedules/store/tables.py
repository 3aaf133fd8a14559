"""The tables of schedules. docs/tables.md describes them for operators."""

import sqlalchemy as sa

from batch_celery.repository.columns import ID, LONG_TEXT, Timestamp
from batch_celery.repository.schema import NAME, TOKEN, WORD, required, table

cursors = table(
    "batch_cursor",
    sa.Column("id", ID, primary_key=True),
    required("job_name", NAME),
    required("name", NAME),
    # Empty for the schedule itself, and random for each of its backfills.
    required("token", TOKEN),
    required("state", WORD),
    required("rules", LONG_TEXT),
    required("versions", LONG_TEXT),
    required("position", Timestamp),
    required("watched_until", Timestamp),
    sa.Column("next_due", Timestamp),
    sa.Column("problem", LONG_TEXT),
    required("created_at", Timestamp),
    sa.UniqueConstraint("job_name", "name", "token", name="batch_cursor_identity"),
)

due_times = table(
    "batch_due_time",
    sa.Column("cursor_id", ID, primary_key=True, autoincrement=False),
    sa.Column("due", Timestamp, primary_key=True),
    required("status", WORD),
    sa.Column("instance_id", ID),
    sa.Column("execution_id", ID),
    required("launched", sa.Boolean),
    sa.Column("note", LONG_TEXT),
    sa.Column("ended_at", Timestamp),
    sa.Index("batch_due_time_by_status", "cursor_id", "status", "due"),
    sa.Index("batch_due_time_by_instance", "instance_id"),
)
