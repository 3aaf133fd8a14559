"""The part of the first migration that `batch://` needs."""

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

from batch_celery.repository.columns import ID, LONG_TEXT, MYSQL, TABLE_OPTIONS


def create(op: Operations) -> None:
    time = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *MYSQL)
    op.create_table(
        "batch_event",
        sa.Column("id", ID, primary_key=True),
        sa.Column("topic", sa.String(16), nullable=False),
        sa.Column("created_at", time, nullable=False),
        sa.Column("messages", LONG_TEXT, nullable=False),
        if_not_exists=True,
        **TABLE_OPTIONS,
    )
    op.create_index("batch_event_by_topic", "batch_event", ["topic", "created_at"], if_not_exists=True)
