"""The tables. docs/tables.md describes them for operators.

There are no foreign keys: checking one takes a shared lock on the parent row, outside the documented lock order.
"""

from typing import Any

import sqlalchemy as sa

from batch_celery.model.results import COUNT_NAMES
from batch_celery.repository.columns import (
    ID,
    LONG_TEXT,
    TABLE_OPTIONS,
    FailureJson,
    Json,
    OutcomeJson,
    Timestamp,
)
from batch_celery.repository.positions import PositionJson

metadata = sa.MetaData()

# A unit's phase. It is NULL once the unit has ended.
READY = "ready"
RUNNING = "running"
WAITING = "waiting"

COUNT_COLUMNS = {name: f"{name.removesuffix('s').replace('retrie', 'retry')}_count" for name in COUNT_NAMES}

_NAME = sa.String(200)
_WORD = sa.String(16)
_TOKEN = sa.String(64)


def _table(name: str, *items: Any, live: bool = False) -> sa.Table:
    """`live` tables go in a second file on SQLite, so that a long write elsewhere does not hold them up."""
    return sa.Table(name, metadata, *items, info={"live": live}, **TABLE_OPTIONS)


def _required(name: str, kind: Any, default: Any = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def _counter(name: str, kind: Any = sa.Integer) -> sa.Column[Any]:
    return _required(name, kind, sa.text("0"))


repository = _table("batch_repository", sa.Column("id", _TOKEN, primary_key=True))

definitions = _table(
    "batch_definition",
    sa.Column("id", _TOKEN, primary_key=True),
    _required("graph", LONG_TEXT),
)

jobs = _table(
    "batch_job",
    sa.Column("name", _NAME, primary_key=True),
    _required("definition_id", _TOKEN),
    _required("registered_at", Timestamp),
)

instances = _table(
    "batch_instance",
    sa.Column("id", ID, primary_key=True),
    _required("job_name", _NAME),
    _required("params_key", _TOKEN),
    _required("params", LONG_TEXT),
    sa.Column("purged_as", _WORD),
    sa.UniqueConstraint("job_name", "params_key", name="batch_instance_identity"),
)

executions = _table(
    "batch_execution",
    sa.Column("id", ID, primary_key=True),
    _required("instance_id", ID),
    _required("number", sa.Integer),
    _required("job_name", _NAME),
    _required("definition_id", _TOKEN),
    sa.Column("root_id", ID),
    sa.Column("parent_unit_id", ID),
    sa.Column("runner", _TOKEN),
    _required("status", _WORD),
    _required("exit_code", _NAME),
    sa.Column("error", FailureJson),
    sa.Column("verdict", OutcomeJson),
    _required("params", LONG_TEXT),
    _required("params_checked", sa.Boolean),
    _required("job_state", LONG_TEXT),
    _required("job_state_writers", Json),
    _required("position", PositionJson),
    _required("created_at", Timestamp),
    sa.Column("started_at", Timestamp),
    sa.Column("ended_at", Timestamp),
    # A launch takes the number after the last ended execution's, so this allows one live execution per instance.
    sa.UniqueConstraint("instance_id", "number", name="batch_execution_number"),
    sa.Index("batch_execution_by_job", "job_name", "id"),
    sa.Index("batch_execution_by_status", "status", "id"),
)

units = _table(
    "batch_unit",
    sa.Column("id", ID, primary_key=True),
    _required("execution_id", ID),
    _required("root_id", ID),
    _required("instance_id", ID),
    sa.Column("parent_id", ID),
    _required("job_name", _NAME),
    _required("step_name", _NAME),
    sa.Column("partition_name", _NAME),
    sa.Column("partition_values", LONG_TEXT),
    _required("kind", _WORD),
    _required("lane", _WORD),
    _required("start", sa.Integer),
    _required("visit", sa.Integer),
    sa.Column("previous_step", _NAME),
    _required("status", _WORD),
    _required("exit_code", _NAME),
    sa.Column("error", FailureJson),
    _required("lost", sa.Boolean, sa.false()),
    sa.Column("phase", _WORD),
    _required("stage", _WORD),
    sa.Column("verdict", OutcomeJson),
    _counter("remaining"),  # Unused. Dropping it is not worth a migration of its own.
    sa.Column("child_id", ID),
    _required("handler", _WORD),
    sa.Column("queue", _NAME),
    _counter("priority"),
    sa.Column("time_limit", sa.Double),
    sa.Column("soft_time_limit", sa.Double),
    _required("transferable", sa.Boolean),
    _required("external", sa.Boolean),
    sa.Column("offer_at", Timestamp),
    _counter("attempt"),
    _counter("stalls"),
    sa.Column("claim", _TOKEN),
    sa.Column("node_id", _TOKEN),
    sa.Column("node_name", _NAME),
    sa.Column("pid", sa.Integer),
    sa.Column("task_id", _TOKEN),
    sa.Column("checkpoint", LONG_TEXT),
    sa.Column("progress", sa.Double),
    *(_counter(name, sa.BigInteger) for name in COUNT_COLUMNS.values()),
    _required("created_at", Timestamp),
    sa.Column("started_at", Timestamp),
    sa.Column("claimed_at", Timestamp),
    sa.Column("ended_at", Timestamp),
    sa.Index("batch_unit_by_instance", "instance_id", "parent_id", "step_name"),
)
sa.Index(
    "batch_unit_open",
    units.c.phase,
    units.c.handler,
    units.c.priority.desc(),
    units.c.id,
    postgresql_where=units.c.phase.is_not(None),
    sqlite_where=units.c.phase.is_not(None),
)

attempts = _table(
    "batch_attempt",
    sa.Column("unit_id", ID, primary_key=True, autoincrement=False),
    sa.Column("attempt", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("node_id", _TOKEN),
    sa.Column("node_name", _NAME),
    sa.Column("task_id", _TOKEN),
    _required("outcome", _WORD),
    _required("reason", LONG_TEXT),
    _required("started_at", Timestamp),
    _required("ended_at", Timestamp),
)

skips = _table(
    "batch_skip",
    sa.Column("id", ID, primary_key=True),
    _required("instance_id", ID),
    _required("execution_id", ID),
    _required("unit_id", ID),
    _required("visit", sa.Integer),
    _required("step_name", _NAME),
    sa.Column("partition_name", _NAME),
    _required("phase", _WORD),
    _required("position", sa.BigInteger),
    _required("error_type", _NAME),
    _required("error", LONG_TEXT),
    sa.Column("item", LONG_TEXT),
    sa.Column("source", LONG_TEXT),
    sa.Column("line", sa.BigInteger),
    sa.Column("record", LONG_TEXT),
    sa.Column("header", LONG_TEXT),
    sa.Index("batch_skip_by_step", "instance_id", "step_name", "visit"),
)

members = _table(
    "batch_member",
    # A pipeline's rows belong to its instance, so that a restart goes on with them.
    sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("parent_id", sa.Integer),
    _required("name", _NAME),
    _required("definition", _NAME),
    _required("path", LONG_TEXT),
    _required("path_key", _TOKEN),
    _required("state", _WORD),
    sa.Column("exit_state", _NAME),
    sa.Column("instance_id", ID),
    sa.Column("execution_id", ID),
    _required("details", LONG_TEXT),
    _required("created_at", Timestamp),
    sa.Column("closed_at", Timestamp),
    sa.Index("batch_member_by_parent", "pipeline_id", "parent_id"),
    sa.Index("batch_member_by_path", "pipeline_id", "path_key"),
    sa.Index("batch_member_by_state", "pipeline_id", "state"),
    sa.Index("batch_member_by_name", "pipeline_id", "name"),
    sa.Index("batch_member_by_definition", "definition", "pipeline_id"),
    sa.Index("batch_member_by_instance", "instance_id", "pipeline_id"),
)

dependencies = _table(
    "batch_dependency",
    sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    _required("member_id", sa.Integer),
    _required("target", _NAME),
    sa.Column("required_id", sa.Integer),
    _required("state", _WORD),
    _required("details", LONG_TEXT),
    sa.Index("batch_dependency_by_member", "pipeline_id", "member_id"),
    sa.Index("batch_dependency_by_target", "pipeline_id", "target"),
    sa.Index("batch_dependency_by_required", "pipeline_id", "required_id"),
)

watches = _table(
    "batch_watch",
    sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
    sa.Column("name", _NAME, primary_key=True),
    sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
    sa.Index("batch_watch_by_pipeline", "pipeline_id"),
)

notices = _table(
    "batch_notice",
    sa.Column("id", ID, primary_key=True),
    _required("pipeline_id", ID),
    _required("kind", _WORD),
    _required("name", _NAME),
    _required("instance_id", ID),
    _required("details", LONG_TEXT),
    sa.Index("batch_notice_by_pipeline", "pipeline_id", "id"),
    sa.Index("batch_notice_by_instance", "instance_id"),
)

nodes = _table(
    "batch_node",
    sa.Column("id", _TOKEN, primary_key=True),
    _required("name", _NAME),
    _required("pid", sa.Integer),
    _required("is_worker", sa.Boolean),
    _required("status", _WORD),
    _required("slots", sa.Integer),
    _required("busy", sa.Integer),
    _required("queues", Json),
    _required("takes_default", sa.Boolean),
    _required("jobs", Json),
    sa.Column("session_pid", sa.Integer),
    _required("started_at", Timestamp),
    _required("heartbeat_at", Timestamp),
    live=True,
)

stop_requests = _table(
    "batch_stop_request",
    sa.Column("execution_id", ID, primary_key=True, autoincrement=False),
    live=True,
)
