"""The first screen: what needs an operator."""

from typing import Any

from batch_celery.flower import attention, listing
from batch_celery.flower.guards import Page
from batch_celery.model.status import RUNNING_STATUSES
from batch_celery.queries import backlog, execution_records, statistics, summaries
from batch_celery.repository.columns import clock

_ROWS = 20


class Overview(Page):
    tab = "Overview"

    async def get(self) -> None:
        if self.request.query_arguments.keys() & {"job", "status", "before"}:  # A bookmark of the list.
            self.redirect(f"{self.link('executions')}?{self.request.query}")
            return
        chosen, offset = self.get_query_argument("of", ""), self.whole_number("offset") or 0
        found = await self.in_thread(self._read, chosen, offset)
        self.render("batch_overview.html", offset=offset, size=_ROWS, brief=listing.brief, **found)

    def _read(self, chosen: str, offset: int) -> dict[str, Any]:
        batch, repository = self.batch, self.batch.repository
        cluster, by_job = batch.nodes(), attention.unfinished_by_job(repository)
        job = chosen if chosen in by_job else None
        late_count, late = attention.late(repository, _ROWS)
        running = [each.record for each in batch.executions(status=RUNNING_STATUSES, limit=_ROWS)]
        with repository.read() as connection:
            now = clock(connection)
        return {
            "now": now,
            "by_job": by_job,
            "job": job,
            "unfinished": summaries.summarise(repository, attention.unfinished(repository, job, offset, _ROWS)),
            "late_count": late_count,
            "late": late,
            "late_runs": execution_records.get_many(repository, [each.execution_id or 0 for each in late]),
            "blocked": attention.blocked(batch),
            "schedules": attention.held_schedules(repository, cluster),
            "unattended": [work for work in backlog.waiting_work(repository, cluster) if work.problem],
            "running": summaries.summarise(repository, running),
            "running_count": statistics.count_running(repository),
        }
