"""The tables of pipelines. docs/tables.md describes them for operators."""

import sqlalchemy as sa

from batch_celery.repository.columns import ID, LONG_TEXT, Timestamp
from batch_celery.repository.schema import NAME, TOKEN, WORD, required, table

members = table(
    "batch_member",
    # A pipeline's rows belong to its instance, so that a restart goes on with them.
    sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("parent_id", sa.Integer),
    required("name", NAME),
    required("definition", NAME),
    required("path", LONG_TEXT),
    required("path_key", TOKEN),
    required("state", WORD),
    sa.Column("exit_state", NAME),
    sa.Column("instance_id", ID),
    sa.Column("execution_id", ID),
    required("details", LONG_TEXT),
    required("created_at", Timestamp),
    sa.Column("closed_at", Timestamp),
    sa.Index("batch_member_by_parent", "pipeline_id", "parent_id"),
    sa.Index("batch_member_by_path", "pipeline_id", "path_key"),
    sa.Index("batch_member_by_state", "pipeline_id", "state"),
    sa.Index("batch_member_by_name", "pipeline_id", "name"),
    sa.Index("batch_member_by_definition", "definition", "pipeline_id"),
    sa.Index("batch_member_by_instance", "instance_id", "pipeline_id"),
)

dependencies = table(
    "batch_dependency",
    sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    required("member_id", sa.Integer),
    required("target", NAME),
    sa.Column("required_id", sa.Integer),
    required("state", WORD),
    required("details", LONG_TEXT),
    sa.Index("batch_dependency_by_member", "pipeline_id", "member_id"),
    sa.Index("batch_dependency_by_target", "pipeline_id", "target"),
    sa.Index("batch_dependency_by_required", "pipeline_id", "required_id"),
)

watches = table(
    "batch_watch",
    sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
    sa.Column("name", NAME, primary_key=True),
    sa.Column("pipeline_id", ID, primary_key=True, autoincrement=False),
    sa.Index("batch_watch_by_pipeline", "pipeline_id"),
)

notices = table(
    "batch_notice",
    sa.Column("id", ID, primary_key=True),
    required("pipeline_id", ID),
    required("kind", WORD),
    required("name", NAME),
    required("instance_id", ID),
    required("details", LONG_TEXT),
    sa.Index("batch_notice_by_pipeline", "pipeline_id", "id"),
    sa.Index("batch_notice_by_instance", "instance_id"),
)
