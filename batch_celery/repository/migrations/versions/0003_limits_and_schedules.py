"""Add what waits, limits, rates, history, schedules and loaded files need.

MySQL commits each statement of DDL, so this may be the second try after a crash. Every part can be repeated.
"""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.schema import SchemaItem

from batch_celery.repository.columns import TABLE_OPTIONS, Timestamp

revision = "0003"
down_revision = "0002"


def upgrade(op: Operations, parts: set[str]) -> None:
    if "main" not in parts:
        return
    _add_waits(op)
    _add_limits(op)
    _add_rates(op)
    _add_history(op)
    _add_schedules(op)
    _add_loaded_files(op)


def _add_table(op: Operations, name: str, *items: SchemaItem) -> None:
    if not sa.inspect(op.get_bind()).has_table(name):
        op.create_table(name, *items, **TABLE_OPTIONS)


def _add_column(op: Operations, table: str, column: sa.Column[Any]) -> None:
    if column.name not in {found["name"] for found in sa.inspect(op.get_bind()).get_columns(table)}:
        op.add_column(table, column)


def _add_waits(op: Operations) -> None:
    _add_column(op, "batch_unit", sa.Column("wake_at", Timestamp))
    _add_column(op, "batch_unit", sa.Column("wait_reason", sa.Text))
    for name in ("timed_seconds", "timed_progress"):
        _add_column(op, "batch_unit", sa.Column(name, sa.Double, nullable=False, server_default=sa.text("0")))
    if not sa.inspect(op.get_bind()).has_index("batch_unit", "batch_unit_sleeping"):
        asleep = sa.text("wake_at IS NOT NULL")
        op.create_index("batch_unit_sleeping", "batch_unit", ["wake_at"], postgresql_where=asleep, sqlite_where=asleep)


def _add_limits(op: Operations) -> None:
    pass


def _add_rates(op: Operations) -> None:
    pass


def _add_history(op: Operations) -> None:
    pass


def _add_schedules(op: Operations) -> None:
    pass


def _add_loaded_files(op: Operations) -> None:
    pass
