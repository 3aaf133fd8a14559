"""Add what waits, limits, rates, history, schedules and loaded files need.

MySQL commits each statement of DDL, so this may be the second try after a crash. Every part can be repeated.
"""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.schema import SchemaItem

from batch_celery.repository.columns import ID, LONG_TEXT, MYSQL, TABLE_OPTIONS, Timestamp

revision = "0003"
down_revision = "0002"

_NAME, _WORD = sa.String(200), sa.String(16)


def upgrade(op: Operations, parts: set[str]) -> None:
    if "live" in parts:
        _add_live_history(op)
        _add_receipts(op)
        _add_rates(op)
    if "main" not in parts:
        return
    _add_waits(op)
    _add_limits(op)
    _add_calls(op)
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
    _add_table(
        op,
        "batch_permit",
        sa.Column("execution_id", ID, primary_key=True, autoincrement=False),
        sa.Column("scope", sa.String(64), primary_key=True),
        sa.Column("line", sa.String(64), nullable=False),
        sa.Column("state", _WORD, nullable=False),
    )
    _add_table(
        op,
        "batch_admission_request",
        sa.Column("id", ID, primary_key=True),
        sa.Column("execution_id", ID, nullable=False),
    )
    _add_column(op, "batch_unit", sa.Column("turn", ID, nullable=False, server_default=sa.text("0")))
    _add_column(op, "batch_unit", sa.Column("pacing", _WORD))
    op.execute("UPDATE batch_unit SET turn = execution_id WHERE phase IS NOT NULL AND partition_name IS NOT NULL")

    def indexes(table: str) -> dict[str | None, list[str | None]]:
        return {index["name"]: index["column_names"] for index in sa.inspect(op.get_bind()).get_indexes(table)}

    for column in ("scope", "line"):
        if f"batch_permit_by_{column}" not in indexes("batch_permit"):
            op.create_index(f"batch_permit_by_{column}", "batch_permit", [column, "state", "execution_id"])
    if "turn" not in (found := indexes("batch_unit").get("batch_unit_open", [])):
        if found:
            op.drop_index("batch_unit_open", "batch_unit")
        is_open = sa.text("phase IS NOT NULL")
        columns: list[Any] = ["phase", "handler", sa.text("priority DESC"), "turn", "id"]
        op.create_index("batch_unit_open", "batch_unit", columns, postgresql_where=is_open, sqlite_where=is_open)
    if op.get_bind().dialect.name not in MYSQL and "batch_unit_placed" not in indexes("batch_unit"):
        placed = sa.text("phase = 'ready' AND handler <> 'local' AND node_id IS NOT NULL")
        op.create_index("batch_unit_placed", "batch_unit", ["node_id"], postgresql_where=placed, sqlite_where=placed)


def _add_rates(op: Operations) -> None:
    name = sa.Column("name", _NAME, primary_key=True)
    _add_table(op, "batch_rate", name, sa.Column("last_permit", sa.BigInteger, nullable=False))


def _add_calls(op: Operations) -> None:
    _add_table(
        op,
        "batch_call",
        sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
        sa.Column("step_name", _NAME, primary_key=True),
        sa.Column("visit", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("item_key", sa.String(64), primary_key=True),
        sa.Column("partition_name", _NAME),
        sa.Column("item", sa.String(64), nullable=False),
        sa.Column("state", _WORD, nullable=False),
        sa.Column("data", LONG_TEXT),
    )
    if "batch_call_by_state" not in {found["name"] for found in sa.inspect(op.get_bind()).get_indexes("batch_call")}:
        op.create_index("batch_call_by_state", "batch_call", ["instance_id", "state", "item"])


def _add_history(op: Operations) -> None:
    _add_table(
        op,
        "batch_history",
        sa.Column("id", ID, primary_key=True),
        sa.Column("job_name", _NAME, nullable=False),
        sa.Column("instance_id", ID),
        sa.Column("execution_id", ID),
        sa.Column("action", _WORD, nullable=False),
        sa.Column("detail", LONG_TEXT),
        sa.Column("actor", LONG_TEXT, nullable=False),
        sa.Column("reason", LONG_TEXT),
        sa.Column("created_at", Timestamp, nullable=False),
    )
    _add_table(
        op,
        "batch_subscription",
        sa.Column("job_name", _NAME, primary_key=True),
        sa.Column("topic", _WORD, primary_key=True),
        sa.Column("renewed_at", Timestamp, nullable=False),
    )
    _add_table(
        op,
        "batch_kept_run",
        sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
        sa.Column("job_name", _NAME, nullable=False),
        *(sa.Column(each, LONG_TEXT, nullable=False) for each in ("identifying", "params", "job_state")),
        sa.Column("ended_at", Timestamp, nullable=False),
    )
    _add_table(
        op,
        "batch_deadline",
        sa.Column("id", ID, primary_key=True),
        sa.Column("job_name", _NAME, nullable=False),
        sa.Column("instance_id", ID),
        sa.Column("schedule", _NAME),
        sa.Column("due_at", Timestamp),
        sa.Column("timezone", _NAME),
        sa.Column("deadline_at", Timestamp, nullable=False),
        sa.Column("is_met", sa.Boolean, nullable=False),
        sa.Column("closed_at", Timestamp),
        sa.UniqueConstraint("instance_id", name="batch_deadline_instance"),
        sa.UniqueConstraint("job_name", "schedule", "due_at", name="batch_deadline_due"),
    )
    for table, index, columns in (
        ("batch_history", "batch_history_by_instance", ["instance_id"]),
        ("batch_deadline", "batch_deadline_unmet", ["is_met", "deadline_at"]),
    ):
        if not sa.inspect(op.get_bind()).has_index(table, index):
            op.create_index(index, table, columns)


def _add_live_history(op: Operations) -> None:
    _add_column(op, "batch_stop_request", sa.Column("actor", LONG_TEXT))
    _add_column(op, "batch_stop_request", sa.Column("reason", LONG_TEXT))
    _add_column(op, "batch_stop_request", sa.Column("created_at", Timestamp))
    _add_table(
        op,
        "batch_last_run",
        sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
        sa.Column("launched_at", Timestamp, primary_key=True),
        sa.Column("params", LONG_TEXT),
        sa.Column("job_state", LONG_TEXT),
        sa.Column("ended_at", Timestamp),
    )


def _add_receipts(op: Operations) -> None:
    _add_table(
        op,
        "batch_receipt",
        sa.Column("token", sa.String(64), primary_key=True),
        sa.Column("address", LONG_TEXT, nullable=False),
        sa.Column("refusal", LONG_TEXT),
        sa.Column("is_settled", sa.Boolean, nullable=False),
        sa.Column("created_at", Timestamp, nullable=False),
    )


def _add_schedules(op: Operations) -> None:
    _add_table(
        op,
        "batch_cursor",
        sa.Column("id", ID, primary_key=True),
        sa.Column("job_name", _NAME, nullable=False),
        sa.Column("name", _NAME, nullable=False),
        sa.Column("token", sa.String(64), nullable=False),
        sa.Column("state", _WORD, nullable=False),
        sa.Column("rules", LONG_TEXT, nullable=False),
        sa.Column("versions", LONG_TEXT, nullable=False),
        sa.Column("position", Timestamp, nullable=False),
        sa.Column("watched_until", Timestamp, nullable=False),
        sa.Column("next_due", Timestamp),
        sa.Column("problem", LONG_TEXT),
        sa.Column("created_at", Timestamp, nullable=False),
        sa.UniqueConstraint("job_name", "name", "token", name="batch_cursor_identity"),
    )
    _add_table(
        op,
        "batch_due_time",
        sa.Column("cursor_id", ID, primary_key=True, autoincrement=False),
        sa.Column("due", Timestamp, primary_key=True),
        sa.Column("status", _WORD, nullable=False),
        sa.Column("instance_id", ID),
        sa.Column("execution_id", ID),
        sa.Column("launched", sa.Boolean, nullable=False),
        sa.Column("note", LONG_TEXT),
        sa.Column("ended_at", Timestamp),
    )
    indexes = {
        "batch_due_time_by_status": ["cursor_id", "status", "due"],
        "batch_due_time_by_instance": ["instance_id"],
    }
    for index, columns in indexes.items():
        if not sa.inspect(op.get_bind()).has_index("batch_due_time", index):
            op.create_index(index, "batch_due_time", columns)


def _add_loaded_files(op: Operations) -> None:
    _add_table(
        op,
        "batch_loaded_file",
        sa.Column("job_name", _NAME, primary_key=True),
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("instance_id", ID, nullable=False),
        sa.Column("step_key", sa.String(64), nullable=False),
        sa.Column("taken_at", Timestamp, nullable=False),
    )
    _add_table(
        op,
        "batch_seen_file",
        sa.Column("job_name", _NAME, primary_key=True),
        sa.Column("name_key", sa.String(64), primary_key=True),
        sa.Column("stamp", sa.String(64), nullable=False),
        sa.Column("digest", sa.String(64), nullable=False),
    )
