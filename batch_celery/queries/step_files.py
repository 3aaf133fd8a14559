"""The files that the completed steps of an instance have read or written."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.engine.units import steps_of
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.position import Position
from batch_celery.model.status import Status
from batch_celery.repository.schema import executions, units

_COMPLETED = units.c.status == Status.COMPLETED.value
_BATCH = 500
MISSING = "/missing"
"""Ends the fingerprint of an output file that was removed between two executions of its job."""


@dataclass(frozen=True)
class FileRecord:
    """A step or partition has read a file to its end, or has written it."""

    path: str
    fingerprint: str
    unit_id: int
    job_name: str
    step_name: str
    execution_id: int
    is_output: bool


def position_of(connection: sa.Connection, execution_id: int) -> Position:
    position: Position = connection.execute(sa.select(executions.c.position).filter_by(id=execution_id)).scalar_one()
    return position


def steps_run_in(connection: sa.Connection, instance_id: int, execution_id: int) -> set[str]:
    query = sa.select(units.c.step_name).where(steps_of(instance_id), units.c.execution_id == execution_id)
    return set(connection.scalars(query))


def steps_within(graph: Graph, name: str) -> Iterator[str]:
    """A step's name and, for a flow step, those of all the steps inside it."""
    yield name
    flows = [spec["flow"]] if "flow" in (spec := graph["steps"].get(name, {})) else []
    for flow in flows:
        for inner, node in graph["flows"][flow]["nodes"].items():
            flows += node.get("flows", ())
            if node["kind"] == "step":
                yield from steps_within(graph, inner)


def files_of_steps(connection: sa.Connection, instance_id: int, step_names: Collection[str]) -> dict[str, FileRecord]:
    """The newest reading of each file by these steps, their partitions and their child jobs."""
    return _newest(connection, [sa.and_(units.c.instance_id == instance_id, units.c.step_name.in_(step_names))])


def files_of_instances(connection: sa.Connection, instance_ids: sa.Select[int]) -> dict[str, FileRecord]:
    """`files_of_steps` for all steps of the instances that a query gives."""
    return _newest(connection, [units.c.instance_id.in_(instance_ids)])


def later_writer(connection: sa.Connection, output: FileRecord) -> str | None:
    """The run of another instance that has published a file under the same path since. This scans the units."""
    own = connection.execute(sa.select(units.c.instance_id, units.c.ended_at).filter_by(id=output.unit_id)).one()
    query = sa.select(units.c.job_name, units.c.execution_id, units.c.checkpoint).where(
        units.c.instance_id != own.instance_id,
        units.c.ended_at >= own.ended_at,
        units.c.checkpoint.contains('"outputs":'),
        units.c.checkpoint.contains(codec.dumps(output.path), autoescape=True),
    )
    for row in connection.execute(query.order_by(units.c.ended_at.desc())).all():
        if output.path in codec.loads(row.checkpoint).get("outputs", {}):
            return f"execution {row.execution_id} of job {row.job_name!r}"
    return None


def file_spans(connection: sa.Connection, execution_id: int, step_name: str) -> list[Any]:
    """The parts of files that a step and its partitions were given, as their reader stored them."""
    query = sa.select(units.c.partition_values, units.c.checkpoint)
    instance_id = connection.scalar(sa.select(executions.c.instance_id).filter_by(id=execution_id))
    spans: list[Any] = []
    for values, checkpoint in connection.execute(query.filter_by(instance_id=instance_id, step_name=step_name)):
        spans += filter(None, [codec.loads(values or "{}").get("file_span")])
        reader = codec.loads(checkpoint or "{}")
        while isinstance(reader, dict) and "reader" in reader:  # `Grouped` wraps the checkpoint of its reader.
            reader = reader["reader"]
        if isinstance(reader, dict) and "at" in reader:
            spans += reader.get("spans", ())
    return spans


def last_ends(connection: sa.Connection, instance_id: int, execution_id: int) -> tuple[datetime, datetime]:
    """When a unit of an earlier execution last completed, and when one last ended in any way."""
    query = sa.select(sa.func.max(units.c.ended_at))
    query = query.where(units.c.instance_id == instance_id, units.c.execution_id != execution_id)
    return connection.execute(query.where(_COMPLETED)).scalar_one(), connection.execute(query).scalar_one()


def missing_outputs(connection: sa.Connection, instance_id: int) -> list[FileRecord]:
    is_marked = units.c.checkpoint.contains(f'{MISSING}"')
    found = _newest(connection, [sa.and_(units.c.instance_id == instance_id, is_marked)])
    return [each for each in found.values() if each.fingerprint.endswith(MISSING)]


def earlier_outputs(connection: sa.Connection, instance_id: int, execution_id: int) -> list[FileRecord]:
    """What the steps that completed before this execution have written."""
    found = _newest(connection, [sa.and_(units.c.instance_id == instance_id, units.c.execution_id != execution_id)])
    return [each for each in found.values() if each.is_output]


def _newest(connection: sa.Connection, conditions: list[sa.ColumnElement[bool]]) -> dict[str, FileRecord]:
    names = ("id", "job_name", "step_name", "execution_id", "checkpoint", "ended_at")
    has_files = units.c.checkpoint.contains('"files":') | units.c.checkpoint.contains('"outputs":')
    read_files = sa.select(*(units.c[name] for name in names)).where(has_files)
    children = sa.select(executions.c.instance_id).join(units, units.c.child_id == executions.c.id)
    rows: list[sa.Row[tuple[object, ...]]] = []
    for condition in conditions:
        rows += connection.execute(read_files.where(condition, _COMPLETED))
        found = connection.scalars(children.where(condition, _COMPLETED)).all()
        conditions += [units.c.instance_id.in_(found[at : at + _BATCH]) for at in range(0, len(found), _BATCH)]
    return {
        path: FileRecord(path, fingerprint, row.id, row.job_name, row.step_name, row.execution_id, kind == "outputs")
        for row in sorted(rows, key=lambda row: (row.ended_at, row.id))
        for kind in ("files", "outputs")
        for path, fingerprint in codec.loads(row.checkpoint).get(kind, {}).items()
    }
