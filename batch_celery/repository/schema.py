"""The engine's tables. docs/tables.md describes them for operators. An extension adds its own to `metadata`.

There are no foreign keys: checking one takes a shared lock on the parent row, outside the documented lock order.
"""

from typing import Any, Final

import sqlalchemy as sa
from sqlalchemy.schema import SchemaItem

from batch_celery.repository.columns import ID, LONG_TEXT, TABLE_OPTIONS, Timestamp
from batch_celery.repository.json_columns import FailureJson, JobStateWritersJson, Json, NodeJobsJson, OutcomeJson
from batch_celery.repository.positions import PositionJson

metadata = sa.MetaData()

_ColumnType = sa.types.TypeEngine[Any] | type[sa.types.TypeEngine[Any]]


class Phase:
    """Where a unit stands. Its phase is NULL once it has ended."""

    READY: Final = "ready"
    RUNNING: Final = "running"
    WAITING: Final = "waiting"
    HELD: Final = "held"
    SLEEPING: Final = "sleeping"
    """It becomes ready at `wake_at`, which is NULL in every other phase."""


COUNT_COLUMNS = {
    "read": "read_count",
    "written": "written_count",
    "filtered": "filtered_count",
    "read_skips": "read_skip_count",
    "process_skips": "process_skip_count",
    "write_skips": "write_skip_count",
    "retries": "retry_count",
    "commits": "commit_count",
}
"""The column of each field of `Counts`, in the order of the fields."""

SKIP_COLUMNS = {
    "step": "step_name",
    "partition": "partition_name",
    "phase": "phase",
    "position": "position",
    "error_type": "error_type",
    "error": "error",
    "item": "item",
    "source": "source",
    "line": "line",
    "record": "record",
    "header": "header",
}
"""The column of each field of `SkippedItem`, in the order of the fields."""

NAME = sa.String(200)
WORD = sa.String(16)
TOKEN = sa.String(64)


def table(name: str, *items: SchemaItem, live: bool = False) -> sa.Table:
    """`live` tables go in a second file on SQLite, so that a long write elsewhere does not hold them up."""
    return sa.Table(name, metadata, *items, info={"live": live}, **TABLE_OPTIONS)


def required(
    name: str, kind: _ColumnType, default: sa.TextClause | sa.ColumnElement[Any] | None = None
) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def _counter(name: str, kind: _ColumnType = sa.Integer) -> sa.Column[Any]:
    return required(name, kind, sa.text("0"))


repository = table("batch_repository", sa.Column("id", TOKEN, primary_key=True))

definitions = table(
    "batch_definition",
    sa.Column("id", TOKEN, primary_key=True),
    required("graph", LONG_TEXT),
)

jobs = table(
    "batch_job",
    sa.Column("name", NAME, primary_key=True),
    required("definition_id", TOKEN),
    required("registered_at", Timestamp),
)

instances = table(
    "batch_instance",
    sa.Column("id", ID, primary_key=True),
    required("job_name", NAME),
    required("params_key", TOKEN),
    required("params", LONG_TEXT),
    sa.Column("purged_as", WORD),
    sa.UniqueConstraint("job_name", "params_key", name="batch_instance_identity"),
)

executions = table(
    "batch_execution",
    sa.Column("id", ID, primary_key=True),
    required("instance_id", ID),
    required("number", sa.Integer),
    required("job_name", NAME),
    required("definition_id", TOKEN),
    sa.Column("root_id", ID),
    sa.Column("parent_unit_id", ID),
    sa.Column("runner", TOKEN),
    required("status", WORD),
    required("exit_code", NAME),
    sa.Column("error", FailureJson),
    sa.Column("verdict", OutcomeJson),
    required("params", LONG_TEXT),
    required("params_checked", sa.Boolean),
    required("job_state", LONG_TEXT),
    required("job_state_writers", JobStateWritersJson),
    required("position", PositionJson),
    required("created_at", Timestamp),
    sa.Column("started_at", Timestamp),
    sa.Column("ended_at", Timestamp),
    sa.Column("trace_context", sa.Text),
    # A launch takes the number after that of the last ended execution. So of two launches at once, only one succeeds.
    sa.UniqueConstraint("instance_id", "number", name="batch_execution_number"),
    sa.Index("batch_execution_by_job", "job_name", "id"),
    sa.Index("batch_execution_by_status", "status", "id"),
)

units = table(
    "batch_unit",
    sa.Column("id", ID, primary_key=True),
    required("execution_id", ID),
    required("root_id", ID),
    required("instance_id", ID),
    sa.Column("parent_id", ID),
    required("job_name", NAME),
    required("step_name", NAME),
    sa.Column("partition_name", NAME),
    sa.Column("partition_values", LONG_TEXT),
    required("kind", WORD),
    required("lane", WORD),
    required("start", sa.Integer),
    required("visit", sa.Integer),
    sa.Column("previous_step", NAME),
    required("status", WORD),
    required("exit_code", NAME),
    sa.Column("error", FailureJson),
    required("lost", sa.Boolean, sa.false()),
    sa.Column("phase", WORD),
    required("stage", WORD),
    sa.Column("verdict", OutcomeJson),
    sa.Column("child_id", ID),
    required("handler", WORD),
    sa.Column("queue", NAME),
    _counter("priority"),
    sa.Column("time_limit", sa.Double),
    sa.Column("soft_time_limit", sa.Double),
    required("transferable", sa.Boolean),
    required("has_step_database", sa.Boolean),
    sa.Column("offer_at", Timestamp),
    _counter("attempt"),
    _counter("stalls"),
    sa.Column("claim", TOKEN),
    sa.Column("node_id", TOKEN),
    sa.Column("node_name", NAME),
    sa.Column("pid", sa.Integer),
    sa.Column("task_id", TOKEN),
    sa.Column("checkpoint", LONG_TEXT),
    sa.Column("progress", sa.Double),
    *(_counter(name, sa.BigInteger) for name in COUNT_COLUMNS.values()),
    required("created_at", Timestamp),
    sa.Column("started_at", Timestamp),
    sa.Column("claimed_at", Timestamp),
    sa.Column("ended_at", Timestamp),
    sa.Column("wake_at", Timestamp),
    sa.Column("wait_reason", sa.Text),
    _counter("timed_seconds", sa.Double),
    _counter("timed_progress", sa.Double),
    _counter("turn", ID),
    sa.Column("pacing", WORD),
    sa.Index("batch_unit_by_instance", "instance_id", "parent_id", "step_name"),
)
sa.Index(
    "batch_unit_open",
    units.c.phase,
    units.c.handler,
    units.c.priority.desc(),
    units.c.turn,
    units.c.id,
    postgresql_where=units.c.phase.is_not(None),
    sqlite_where=units.c.phase.is_not(None),
)
IS_PLACED = sa.text("phase = 'ready' AND handler <> 'local' AND node_id IS NOT NULL")
"""A ready unit that only one worker may take. A query must have this very text to use the index."""
# MySQL has no partial indexes, and a full one would slow every claim.
sa.Index("batch_unit_placed", units.c.node_id, postgresql_where=IS_PLACED, sqlite_where=IS_PLACED).ddl_if(
    dialect=("postgresql", "sqlite")  # type: ignore[arg-type]
)
sa.Index(
    "batch_unit_sleeping",
    units.c.wake_at,
    postgresql_where=units.c.wake_at.is_not(None),
    sqlite_where=units.c.wake_at.is_not(None),
)

permits = table(
    "batch_permit",
    sa.Column("execution_id", ID, primary_key=True, autoincrement=False),
    sa.Column("scope", TOKEN, primary_key=True),
    required("line", TOKEN),
    required("state", WORD),
    sa.Index("batch_permit_by_scope", "scope", "state", "execution_id"),
    sa.Index("batch_permit_by_line", "line", "state", "execution_id"),
)

admission_requests = table(
    "batch_admission_request",
    sa.Column("id", ID, primary_key=True),
    required("execution_id", ID),
)

attempts = table(
    "batch_attempt",
    sa.Column("unit_id", ID, primary_key=True, autoincrement=False),
    sa.Column("attempt", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("node_id", TOKEN),
    sa.Column("node_name", NAME),
    sa.Column("task_id", TOKEN),
    required("outcome", WORD),
    required("reason", LONG_TEXT),
    required("started_at", Timestamp),
    required("ended_at", Timestamp),
)

skips = table(
    "batch_skip",
    sa.Column("id", ID, primary_key=True),
    required("instance_id", ID),
    required("execution_id", ID),
    required("unit_id", ID),
    required("visit", sa.Integer),
    required("step_name", NAME),
    sa.Column("partition_name", NAME),
    required("phase", WORD),
    required("position", sa.BigInteger),
    required("error_type", NAME),
    required("error", LONG_TEXT),
    sa.Column("item", LONG_TEXT),
    sa.Column("source", LONG_TEXT),
    sa.Column("line", sa.BigInteger),
    sa.Column("record", LONG_TEXT),
    sa.Column("header", LONG_TEXT),
    sa.Index("batch_skip_by_step", "instance_id", "step_name", "visit"),
)

loaded_files = table(
    "batch_loaded_file",
    sa.Column("job_name", NAME, primary_key=True),
    sa.Column("digest", TOKEN, primary_key=True),
    required("name", sa.Text),
    required("instance_id", ID),
    required("step_key", TOKEN),
    required("taken_at", Timestamp),
)

seen_files = table(
    "batch_seen_file",
    sa.Column("job_name", NAME, primary_key=True),
    sa.Column("name_key", TOKEN, primary_key=True),
    required("stamp", TOKEN),
    required("digest", TOKEN),
)

nodes = table(
    "batch_node",
    sa.Column("id", TOKEN, primary_key=True),
    required("name", NAME),
    required("pid", sa.Integer),
    required("is_worker", sa.Boolean),
    required("status", WORD),
    required("slots", sa.Integer),
    required("busy", sa.Integer),
    required("queues", Json),
    required("takes_default", sa.Boolean),
    required("jobs", NodeJobsJson),
    sa.Column("session_pid", sa.Integer),
    required("started_at", Timestamp),
    required("heartbeat_at", Timestamp),
    live=True,
)

stop_requests = table(
    "batch_stop_request",
    sa.Column("execution_id", ID, primary_key=True, autoincrement=False),
    sa.Column("actor", LONG_TEXT),
    sa.Column("reason", LONG_TEXT),
    sa.Column("created_at", Timestamp),
    live=True,
)

history = table(
    "batch_history",
    sa.Column("id", ID, primary_key=True),
    required("job_name", NAME),
    sa.Column("instance_id", ID),
    sa.Column("execution_id", ID),
    required("action", WORD),
    sa.Column("detail", LONG_TEXT),
    required("actor", LONG_TEXT),
    sa.Column("reason", LONG_TEXT),
    required("created_at", Timestamp),
    sa.Index("batch_history_by_instance", "instance_id"),
)

subscriptions = table(
    "batch_subscription",
    sa.Column("job_name", NAME, primary_key=True),
    sa.Column("topic", WORD, primary_key=True),
    required("renewed_at", Timestamp),
)

# It is live, because a step adds its row while that step's own transaction is open.
last_runs = table(
    "batch_last_run",
    sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
    sa.Column("launched_at", Timestamp, primary_key=True),
    sa.Column("params", LONG_TEXT),
    sa.Column("job_state", LONG_TEXT),
    sa.Column("ended_at", Timestamp),
    live=True,
)

# It is live, because a stop must not wait for a step that holds SQLite's write lock.
receipts = table(
    "batch_receipt",
    sa.Column("token", sa.String(64), primary_key=True),
    required("address", LONG_TEXT),
    sa.Column("refusal", LONG_TEXT),
    required("is_settled", sa.Boolean),
    required("created_at", Timestamp),
    live=True,
)

kept_runs = table(
    "batch_kept_run",
    sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
    required("job_name", NAME),
    required("identifying", LONG_TEXT),
    required("params", LONG_TEXT),
    required("job_state", LONG_TEXT),
    required("ended_at", Timestamp),
)
