"""The pages under /batch, and the three actions."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from tornado import web

from batch_celery.api.batch import BaseBatch
from batch_celery.dispatch import config
from batch_celery.flower import detail, metrics, pipelines
from batch_celery.flower.guards import Page
from batch_celery.model.status import RUNNING_STATUSES, Status
from batch_celery.queries import statistics, timeline
from batch_celery.repository.columns import clock

PAGE_SIZE = 50

_FILTERS = {"": (), "RUNNING": RUNNING_STATUSES} | {
    status.value: (status,) for status in Status if not status.is_running
}


def routes(batch: BaseBatch, root: str) -> list[Any]:
    """`root` is Flower's own address, with any url_prefix and a final slash."""
    home, shared = re.escape(f"{root}batch"), {"batch": batch, "home": f"{root}batch"}
    execution = f"{home}/executions/([0-9]{{1,18}})"
    found: list[Any] = [
        (f"{home}(?:/|/executions/?)?", Executions, shared),
        (execution, Execution, shared),
        (f"{execution}/steps/([0-9]{{1,18}})", Partitions, shared),
        (f"{execution}/skips", Skips, shared),
        (f"{execution}/(stop|restart|abandon)", Action, shared),
        (f"{home}/pipelines", Pipelines, shared),
        (f"{home}/nodes", Nodes, shared),
        (f"{home}/static/(.*)", web.StaticFileHandler, {"path": str(Path(__file__).with_name("static"))}),
        (re.escape(f"{root}metrics"), metrics.Metrics, {"exporter": metrics.Exporter(batch)}),
    ]
    if not config.has_broker(batch.app):  # Flower's own page would be an error.
        found.append(
            (re.escape(f"{root}broker"), web.RedirectHandler, {"url": f"{root}batch/nodes", "permanent": False})
        )
    return found


class Executions(Page):
    async def get(self) -> None:
        job, status = self.get_query_argument("job", ""), self.get_query_argument("status", "").upper()
        before = self.whole_number("before")
        if status not in _FILTERS:
            self.refuse(400, f"status must be one of {', '.join(filter(None, _FILTERS))}, but is {status[:50]!r}.")
            return
        found = await self.in_thread(self._read, job, status, before)
        self.render("batch_executions.html", job=job, status=status, before=before, **found)

    def _read(self, job: str, status: str, before: int | None) -> dict[str, Any]:
        found = self.batch.executions(job or None, status=_FILTERS[status], before=before, limit=PAGE_SIZE + 1)
        counts = Counter(statistics.executions_by_status(self.batch.repository, job or None))
        with self.batch.repository.read() as connection:
            now = clock(connection)
        return {
            "records": [execution.record for execution in found[:PAGE_SIZE]],
            "more": len(found) > PAGE_SIZE,
            "jobs": sorted({*self.batch.jobs, *statistics.job_names(self.batch.repository), job} - {""}),
            "counts": {key: sum(counts[state] for state in states or Status) for key, states in _FILTERS.items()},
            "now": now,
        }


class Execution(Page):
    async def get(self, execution_id: str) -> None:
        offset = self.whole_number("offset") or 0
        found = await self.in_thread(detail.execution, self.batch, int(execution_id))
        if not found["is_pipeline"]:
            self.render("batch_execution.html", **found)
            return
        self.tab = Pipelines.tab
        found |= await self.in_thread(
            pipelines.members, self.batch, int(execution_id), found["obstacles"], offset, PAGE_SIZE
        )
        self.render("batch_pipeline.html", offset=offset, size=PAGE_SIZE, **found)


class Pipelines(Page):
    tab = "Pipelines"

    async def get(self) -> None:
        before = self.whole_number("before")
        runs = await self.in_thread(pipelines.runs, self.batch, before, PAGE_SIZE + 1)
        self.render("batch_pipelines.html", runs=runs[:PAGE_SIZE], more=len(runs) > PAGE_SIZE, before=before)


class Partitions(Page):
    async def get(self, execution_id: str, step_id: str) -> None:
        offset = self.whole_number("offset") or 0
        found = await self.in_thread(detail.partitions, self.batch, int(execution_id), int(step_id), offset, PAGE_SIZE)
        self.render("batch_partitions.html", offset=offset, size=PAGE_SIZE, **found)


class Skips(Page):
    async def get(self, execution_id: str) -> None:
        after = self.whole_number("after") or 0
        self.render("batch_skips.html", after=after, **await self.in_thread(self._read, int(execution_id), after))

    def _read(self, execution_id: int, after: int) -> dict[str, Any]:
        record = self.batch.execution(execution_id).record
        with self.batch.repository.read() as connection:
            found = timeline.skipped(connection, record, after, PAGE_SIZE + 1)
        return {"record": record, "skips": found[:PAGE_SIZE], "more": len(found) > PAGE_SIZE}


class Nodes(Page):
    tab = "Nodes"

    async def get(self) -> None:
        nodes, waiting = await self.in_thread(lambda: (self.batch.nodes(), statistics.waiting(self.batch.repository)))
        self.render("batch_nodes.html", nodes=nodes, waiting=waiting[0], oldest=waiting[1])


class Action(Page):
    async def post(self, execution_id: str, action: str) -> None:
        if refusal := self.why_no_actions:
            self.refuse(*refusal)
            return
        by = self.actor
        execution = await self.in_thread(lambda: getattr(self.batch.execution(int(execution_id)), action)(by=by))
        self.redirect(self.link("executions", execution.id), status=303)
