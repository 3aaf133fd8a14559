"""The items that an execution has skipped."""

from typing import Any

from batch_celery.flower.guards import Page
from batch_celery.queries import timeline


class Skips(Page):
    async def get(self, execution_id: str) -> None:
        after = self.whole_number("after") or 0
        self.render("batch_skips.html", after=after, **await self.in_thread(self._read, int(execution_id), after))

    def _read(self, execution_id: int, after: int) -> dict[str, Any]:
        record = self.batch.execution(execution_id).record
        with self.batch.repository.read() as connection:
            found = timeline.skipped(connection, record, after, self.page_size + 1)
        return {"record": record, "skips": found[: self.page_size], "more": len(found) > self.page_size}
