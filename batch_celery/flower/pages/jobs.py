"""Every job that the workers or Flower have."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.api.batch import BaseBatch
from batch_celery.engine import definitions
from batch_celery.flower import versions
from batch_celery.flower.guards import Page
from batch_celery.model.job_limits import Limit, limits_of
from batch_celery.model.nodes import NodeStatus
from batch_celery.pipelines.definition.plan import is_pipeline
from batch_celery.queries import execution_records
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.repository.schema import executions
from batch_celery.schedules.store import cursors

_LATEST = sa.select(sa.func.max(executions.c.id)).where(executions.c.job_name == sa.bindparam("job"))


class Timing(NamedTuple):
    when: str
    note: str
    next_due: datetime | None = None


class Row(NamedTuple):
    name: str
    is_pipeline: bool
    parameters: list[str]
    schedules: list[Timing]
    limits: list[Limit]
    last: ExecutionRecord | None
    workers: int


class Jobs(Page):
    tab = "Jobs"

    async def get(self) -> None:
        search, offset = self.get_query_argument("search", ""), self.whole_number("offset") or 0
        count, rows = await self.in_thread(_read, self.batch, search, slice(offset, offset + self.page_size))
        self.render("batch_jobs.html", rows=rows, count=count, search=search, offset=offset, size=self.page_size)


def _read(batch: BaseBatch, search: str, page: slice) -> tuple[int, list[Row]]:
    registered, nodes, schedules = definitions.all_registered(batch.repository), batch.nodes(), _schedules(batch)
    names = sorted(name for name in {*registered, *batch.jobs} if search.casefold() in name.casefold())
    with batch.repository.read() as connection:
        latest = {name: connection.scalar(_LATEST, {"job": name}) or 0 for name in names[page]}
    records = execution_records.get_many(batch.repository, list(latest.values()))
    rows = []
    for name in latest:
        graph = versions.choose(name, registered.get(name), batch.jobs.get(name), nodes)
        assert graph is not None
        workers = sum(node.is_worker and node.status is NodeStatus.ACTIVE and name in node.jobs for node in nodes)
        parameters, last = list(graph["params"] or graph.get("files", ())), records.get(latest[name])
        rows.append(Row(name, is_pipeline(graph), parameters, schedules[name], limits_of(graph), last, workers))
    return len(names), rows


def _schedules(batch: BaseBatch) -> defaultdict[str, list[Timing]]:
    with batch.repository.read() as connection:
        stored = cursors.find(connection)
    found, known = defaultdict(list), {(cursor.job_name, cursor.name) for cursor in stored}
    for cursor in stored:
        when = f"{cursor.rules.timetable} ({cursor.rules.timetable.zone})"
        if cursor.state is cursors.State.PAUSED:
            found[cursor.job_name].append(Timing(when, "paused"))
        elif cursor.is_live:
            found[cursor.job_name].append(Timing(when, "next" if cursor.next_due else "", cursor.next_due))
    for job in batch.jobs.values():
        for name, schedule in job.schedules.items():
            if (job.name, name) not in known:
                when = f"{schedule.timetable} ({schedule.timetable.zone})"
                found[job.name].append(Timing(when, "begins when a worker has it"))
    return found
