"""The list of executions."""

from collections import Counter
from typing import Any

from batch_celery.flower.guards import Page
from batch_celery.model.status import RUNNING_STATUSES, Status
from batch_celery.queries import statistics
from batch_celery.repository.columns import clock

_FILTERS = {"": (), "RUNNING": RUNNING_STATUSES} | {
    status.value: (status,) for status in Status if not status.is_running
}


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
        found = self.batch.executions(job or None, status=_FILTERS[status], before=before, limit=self.page_size + 1)
        counts = Counter(statistics.executions_by_status(self.batch.repository, job or None))
        with self.batch.repository.read() as connection:
            now = clock(connection)
        return {
            "records": [execution.record for execution in found[: self.page_size]],
            "more": len(found) > self.page_size,
            "jobs": sorted({*self.batch.jobs, *statistics.job_names(self.batch.repository), job} - {""}),
            "counts": {key: sum(counts[state] for state in states or Status) for key, states in _FILTERS.items()},
            "now": now,
        }
