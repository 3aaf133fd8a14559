"""What a list says of each execution beyond its own row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.engine.repository import Repository
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.status import Status
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.execution_search import PAGE_SIZE
from batch_celery.queries.statistics import ITEMS
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import Phase, executions, units


class Restart(NamedTuple):
    id: int
    status: Status


@dataclass(frozen=True)
class Summary:
    record: ExecutionRecord
    params: dict[str, Any]
    """Those that tell it from the job's other runs."""
    skipped: int
    """With what the executions that it continues have skipped."""
    restart: Restart | None
    """The latest execution of its instance, unless it is that one."""
    is_held: bool
    """It waits for a limit."""


def summarise(repository: Repository, records: Sequence[ExecutionRecord]) -> list[Summary]:
    with repository.read() as connection:
        pages = (records[first : first + PAGE_SIZE] for first in range(0, len(records), PAGE_SIZE))
        return [summary for page in pages for summary in _summarise(repository, connection, page)]


def telling_params(record: ExecutionRecord, graph: Graph) -> dict[str, Any]:
    """The parameters that do not have their defaults, with the identifying ones first."""
    described = graph["params"] or {}

    def is_default(name: str, value: object) -> bool:
        field = described.get(name, {})
        return "default" in field and codec.canonical({name: field["default"]}) == codec.canonical({name: value})

    kept = [(name, value) for name, value in record.params.items() if not is_default(name, value)]
    return dict(sorted(kept, key=lambda pair: pair[0] not in record.identifying))


def _summarise(repository: Repository, connection: sa.Connection, records: Sequence[ExecutionRecord]) -> list[Summary]:
    instance_ids = {record.instance_id for record in records}
    runs = sa.select(executions.c.instance_id, executions.c.id, executions.c.status)
    latest = {
        row.instance_id: Restart(row.id, load_status(row.status))
        for row in connection.execute(
            runs.where(executions.c.instance_id.in_(instance_ids)).order_by(executions.c.number)
        )
    }
    keys, is_held = (units.c.instance_id, units.c.execution_id), sa.case((units.c.phase == Phase.HELD, 1))
    sums = sa.select(*keys, sa.func.sum(ITEMS["skipped"]), sa.func.count(is_held)).group_by(*keys)
    skipped: defaultdict[int, dict[int, int]] = defaultdict(dict)
    held = {}
    for instance_id, execution_id, skips, count in connection.execute(sums.where(keys[0].in_(instance_ids))):
        skipped[instance_id][execution_id], held[execution_id] = int(skips), count > 0

    def summary(record: ExecutionRecord) -> Summary:
        last = latest.get(record.instance_id)
        return Summary(
            record,
            telling_params(record, definitions.load(repository, connection, record.definition_id)),
            sum(count for each, count in skipped[record.instance_id].items() if each <= record.id),
            last if last is not None and last.id > record.id else None,
            held.get(record.id, False),
        )

    return [summary(record) for record in records]
