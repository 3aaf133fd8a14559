"""The first tables."""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

from batch_celery.repository.columns import ID, LONG_TEXT, MYSQL, TABLE_OPTIONS

revision = "0001"
down_revision = None

TEXT = LONG_TEXT
TIME = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *MYSQL)
# MySQL commits each statement of DDL, so this may be the second try after a crash.
OPTIONS: dict[str, Any] = {**TABLE_OPTIONS, "if_not_exists": True}


def upgrade(op: Operations, parts: set[str]) -> None:
    if "main" in parts:
        _pipelines(op)
        _main(op)
    if "live" in parts:
        _live(op)


def _index(op: Operations, name: str, table: str, columns: list[Any], **options: Any) -> None:
    if not sa.inspect(op.get_bind()).has_index(table, name):
        op.create_index(name, table, columns, **options)


def _main(op: Operations) -> None:
    op.create_table(
        "batch_repository",
        sa.Column("id", sa.String(64), primary_key=True),
        **OPTIONS,
    )
    op.create_table(
        "batch_definition",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("graph", TEXT, nullable=False),
        **OPTIONS,
    )
    op.create_table(
        "batch_job",
        sa.Column("name", sa.String(200), primary_key=True),
        sa.Column("definition_id", sa.String(64), nullable=False),
        sa.Column("registered_at", TIME, nullable=False),
        **OPTIONS,
    )
    op.create_table(
        "batch_instance",
        sa.Column("id", ID, primary_key=True),
        sa.Column("job_name", sa.String(200), nullable=False),
        sa.Column("params_key", sa.String(64), nullable=False),
        sa.Column("params", TEXT, nullable=False),
        sa.Column("purged_as", sa.String(16)),
        sa.UniqueConstraint("job_name", "params_key", name="batch_instance_identity"),
        **OPTIONS,
    )
    op.create_table(
        "batch_execution",
        sa.Column("id", ID, primary_key=True),
        sa.Column("instance_id", ID, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("job_name", sa.String(200), nullable=False),
        sa.Column("definition_id", sa.String(64), nullable=False),
        sa.Column("root_id", ID),
        sa.Column("parent_unit_id", ID),
        sa.Column("runner", sa.String(64)),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("exit_code", sa.String(200), nullable=False),
        sa.Column("error", TEXT),
        sa.Column("verdict", TEXT),
        sa.Column("params", TEXT, nullable=False),
        sa.Column("params_checked", sa.Boolean, nullable=False),
        sa.Column("job_state", TEXT, nullable=False),
        sa.Column("job_state_writers", TEXT, nullable=False),
        sa.Column("position", TEXT, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("started_at", TIME),
        sa.Column("ended_at", TIME),
        sa.UniqueConstraint("instance_id", "number", name="batch_execution_number"),
        **OPTIONS,
    )
    _index(op, "batch_execution_by_job", "batch_execution", ["job_name", "id"])
    _index(op, "batch_execution_by_status", "batch_execution", ["status", "id"])
    op.create_table(
        "batch_unit",
        sa.Column("id", ID, primary_key=True),
        sa.Column("execution_id", ID, nullable=False),
        sa.Column("root_id", ID, nullable=False),
        sa.Column("instance_id", ID, nullable=False),
        sa.Column("parent_id", ID),
        sa.Column("job_name", sa.String(200), nullable=False),
        sa.Column("step_name", sa.String(200), nullable=False),
        sa.Column("partition_name", sa.String(200)),
        sa.Column("partition_values", TEXT),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("lane", sa.String(16), nullable=False),
        sa.Column("start", sa.Integer, nullable=False),
        sa.Column("visit", sa.Integer, nullable=False),
        sa.Column("previous_step", sa.String(200)),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("exit_code", sa.String(200), nullable=False),
        sa.Column("error", TEXT),
        sa.Column("lost", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("phase", sa.String(16)),
        sa.Column("stage", sa.String(16), nullable=False),
        sa.Column("verdict", TEXT),
        sa.Column("remaining", sa.Integer, nullable=False, server_default=sa.text("0")),
        sa.Column("child_id", ID),
        sa.Column("handler", sa.String(16), nullable=False),
        sa.Column("queue", sa.String(200)),
        sa.Column("priority", sa.Integer, nullable=False, server_default=sa.text("0")),
        sa.Column("time_limit", sa.Double),
        sa.Column("soft_time_limit", sa.Double),
        sa.Column("transferable", sa.Boolean, nullable=False),
        sa.Column("external", sa.Boolean, nullable=False),
        sa.Column("offer_at", TIME),
        sa.Column("attempt", sa.Integer, nullable=False, server_default=sa.text("0")),
        sa.Column("stalls", sa.Integer, nullable=False, server_default=sa.text("0")),
        sa.Column("claim", sa.String(64)),
        sa.Column("node_id", sa.String(64)),
        sa.Column("node_name", sa.String(200)),
        sa.Column("pid", sa.Integer),
        sa.Column("task_id", sa.String(64)),
        sa.Column("checkpoint", TEXT),
        sa.Column("progress", sa.Double),
        sa.Column("read_count", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("written_count", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("filtered_count", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("read_skip_count", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("process_skip_count", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("write_skip_count", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("retry_count", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("commit_count", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("started_at", TIME),
        sa.Column("claimed_at", TIME),
        sa.Column("ended_at", TIME),
        **OPTIONS,
    )
    _index(op, "batch_unit_by_instance", "batch_unit", ["instance_id", "parent_id", "step_name"])
    is_open = sa.text("phase IS NOT NULL")
    _index(
        op,
        "batch_unit_open",
        "batch_unit",
        ["phase", "handler", sa.text("priority DESC"), "id"],
        postgresql_where=is_open,
        sqlite_where=is_open,
    )
    op.create_table(
        "batch_attempt",
        sa.Column("unit_id", ID, primary_key=True, autoincrement=False),
        sa.Column("attempt", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("node_id", sa.String(64)),
        sa.Column("node_name", sa.String(200)),
        sa.Column("task_id", sa.String(64)),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("reason", TEXT, nullable=False),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("ended_at", TIME, nullable=False),
        **OPTIONS,
    )
    op.create_table(
        "batch_skip",
        sa.Column("id", ID, primary_key=True),
        sa.Column("instance_id", ID, nullable=False),
        sa.Column("execution_id", ID, nullable=False),
        sa.Column("unit_id", ID, nullable=False),
        sa.Column("visit", sa.Integer, nullable=False),
        sa.Column("step_name", sa.String(200), nullable=False),
        sa.Column("partition_name", sa.String(200)),
        sa.Column("phase", sa.String(16), nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("error_type", sa.String(200), nullable=False),
        sa.Column("error", TEXT, nullable=False),
        sa.Column("item", TEXT),
        sa.Column("source", TEXT),
        sa.Column("line", sa.BigInteger),
        sa.Column("record", TEXT),
        sa.Column("header", TEXT),
        **OPTIONS,
    )
    _index(op, "batch_skip_by_step", "batch_skip", ["instance_id", "step_name", "visit"])
    repository = sa.table("batch_repository", sa.column("id"))
    if op.get_bind().scalar(sa.select(repository.c.id)) is None:
        op.execute(repository.insert().values(id=uuid.uuid4().hex))


def _pipelines(op: Operations) -> None:
    op.create_table(
        "batch_member",
        sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("parent_id", sa.Integer),
        sa.Column("name", sa.String(200), nullable=False),
        sa.Column("definition", sa.String(200), nullable=False),
        sa.Column("path", TEXT, nullable=False),
        sa.Column("path_key", sa.String(64), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("exit_state", sa.String(200)),
        sa.Column("instance_id", ID),
        sa.Column("execution_id", ID),
        sa.Column("details", TEXT, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("closed_at", TIME),
        **OPTIONS,
    )
    _index(op, "batch_member_by_parent", "batch_member", ["pipeline_id", "parent_id"])
    _index(op, "batch_member_by_path", "batch_member", ["pipeline_id", "path_key"])
    _index(op, "batch_member_by_state", "batch_member", ["pipeline_id", "state"])
    _index(op, "batch_member_by_name", "batch_member", ["pipeline_id", "name"])
    _index(op, "batch_member_by_definition", "batch_member", ["definition", "pipeline_id"])
    _index(op, "batch_member_by_instance", "batch_member", ["instance_id", "pipeline_id"])
    op.create_table(
        "batch_dependency",
        sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("member_id", sa.Integer, nullable=False),
        sa.Column("target", sa.String(200), nullable=False),
        sa.Column("required_id", sa.Integer),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("details", TEXT, nullable=False),
        **OPTIONS,
    )
    _index(op, "batch_dependency_by_member", "batch_dependency", ["pipeline_id", "member_id"])
    _index(op, "batch_dependency_by_target", "batch_dependency", ["pipeline_id", "target"])
    _index(op, "batch_dependency_by_required", "batch_dependency", ["pipeline_id", "required_id"])
    op.create_table(
        "batch_watch",
        sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
        sa.Column("name", sa.String(200), primary_key=True),
        sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
        **OPTIONS,
    )
    _index(op, "batch_watch_by_pipeline", "batch_watch", ["pipeline_id"])
    op.create_table(
        "batch_notice",
        sa.Column("id", ID, primary_key=True),
        sa.Column("pipeline_id", ID, nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("name", sa.String(200), nullable=False),
        sa.Column("instance_id", ID, nullable=False),
        sa.Column("details", TEXT, nullable=False),
        **OPTIONS,
    )
    _index(op, "batch_notice_by_pipeline", "batch_notice", ["pipeline_id", "id"])
    _index(op, "batch_notice_by_instance", "batch_notice", ["instance_id"])


def _live(op: Operations) -> None:
    op.create_table(
        "batch_node",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("name", sa.String(200), nullable=False),
        sa.Column("pid", sa.Integer, nullable=False),
        sa.Column("is_worker", sa.Boolean, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("slots", sa.Integer, nullable=False),
        sa.Column("busy", sa.Integer, nullable=False),
        sa.Column("queues", TEXT, nullable=False),
        sa.Column("takes_default", sa.Boolean, nullable=False),
        sa.Column("jobs", TEXT, nullable=False),
        sa.Column("session_pid", sa.Integer),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("heartbeat_at", TIME, nullable=False),
        **OPTIONS,
    )
    op.create_table(
        "batch_stop_request",
        sa.Column("execution_id", ID, primary_key=True, autoincrement=False),
        **OPTIONS,
    )
    op.create_table(
        "batch_event",
        sa.Column("id", ID, primary_key=True),
        sa.Column("topic", sa.String(16), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("messages", TEXT, nullable=False),
        **OPTIONS,
    )
    _index(op, "batch_event_by_topic", "batch_event", ["topic", "created_at"])
