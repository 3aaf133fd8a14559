"""The table of deadlines. docs/tables.md describes it for operators."""

import sqlalchemy as sa

from batch_celery.repository.columns import ID, Timestamp
from batch_celery.repository.schema import NAME, required, table

deadlines = table(
    "batch_deadline",
    sa.Column("id", ID, primary_key=True),
    required("job_name", NAME),
    sa.Column("instance_id", ID),
    sa.Column("schedule", NAME),
    sa.Column("due_at", Timestamp),
    sa.Column("timezone", NAME),
    required("deadline_at", Timestamp),
    required("is_met", sa.Boolean),
    sa.Column("closed_at", Timestamp),
    sa.UniqueConstraint("instance_id", name="batch_deadline_instance"),
    sa.UniqueConstraint("job_name", "schedule", "due_at", name="batch_deadline_due"),
    sa.Index("batch_deadline_unmet", "is_met", "deadline_at"),
)
