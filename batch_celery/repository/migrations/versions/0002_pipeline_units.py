"""Give the units of pipelines kinds of their own, drop an unread counter, rename `external` and add `trace_context`.

MySQL commits each statement of DDL, so this may be the second try after a crash. Every part can be repeated.
"""

import json

import sqlalchemy as sa
from alembic.operations import Operations

revision = "0002"
down_revision = "0001"

definitions = sa.table("batch_definition", sa.column("id"), sa.column("graph"))
executions = sa.table("batch_execution", sa.column("instance_id"), sa.column("id"), sa.column("definition_id"))
units = sa.table("batch_unit", *map(sa.column, ("instance_id", "execution_id", "parent_id", "step_name", "kind")))
checkpoints = sa.table("batch_unit", sa.column("id"), sa.column("checkpoint"))


def upgrade(op: Operations, parts: set[str]) -> None:
    if "main" not in parts:
        return
    connection = op.get_bind()
    may_be_pipelines = sa.select(definitions.c.id).where(definitions.c.graph.contains('"pipeline"'))
    for definition_id in connection.scalars(may_be_pipelines).all():
        _upgrade_pipeline(connection, definition_id)
    if "trace_context" not in {column["name"] for column in sa.inspect(connection).get_columns("batch_execution")}:
        op.add_column("batch_execution", sa.Column("trace_context", sa.Text))
    _move_submission_counts(connection)
    columns = {column["name"] for column in sa.inspect(connection).get_columns("batch_unit")}
    if "remaining" in columns:
        op.drop_column("batch_unit", "remaining")
    # Version 0.1.0 checks the revision only when it starts. It names this column whenever it adds or loads a unit, so
    # the new name also keeps a process that is still running from launching or running anything.
    if "external" in columns:
        old_name = connection.dialect.identifier_preparer.quote_identifier("external")
        op.execute(f"ALTER TABLE batch_unit RENAME COLUMN {old_name} TO has_step_database")


def _move_submission_counts(connection: sa.Connection) -> None:
    """A checkpoint keeps what belongs to pipelines under "extensions"."""
    may_have_counts = sa.select(checkpoints).where(checkpoints.c.checkpoint.contains('"submitted":'))
    for unit_id, text in connection.execute(may_have_counts).all():
        if "submitted" in (checkpoint := json.loads(text)):
            checkpoint["extensions"] = {"pipeline_submissions": checkpoint.pop("submitted")}
            text = json.dumps(checkpoint, separators=(",", ":"))
            connection.execute(checkpoints.update().where(checkpoints.c.id == unit_id).values(checkpoint=text))


def _upgrade_pipeline(connection: sa.Connection, definition_id: str) -> None:
    is_this = definitions.c.id == definition_id
    graph = json.loads(connection.execute(sa.select(definitions.c.graph).where(is_this)).scalar_one())
    if "pipeline" not in graph:
        return
    runs = executions.c.definition_id == definition_id
    connection.execute(
        units.update()
        .where(
            units.c.instance_id.in_(sa.select(executions.c.instance_id).where(runs)),
            units.c.execution_id.in_(sa.select(executions.c.id).where(runs)),
            units.c.step_name == "pipeline",
        )
        .values(kind=sa.case((units.c.parent_id.is_(None), "pipeline"), else_="evaluation"))
    )
    # The definition keeps its id, although that is no longer the hash of its text. Executions refer to it by that id.
    graph["steps"]["pipeline"] |= {"kind": "pipeline", "details": graph.pop("pipeline")}
    connection.execute(definitions.update().where(is_this).values(graph=json.dumps(graph)))
