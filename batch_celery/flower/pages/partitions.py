"""The partitions of one step."""

from batch_celery.flower import detail
from batch_celery.flower.guards import Page


class Partitions(Page):
    async def get(self, execution_id: str, step_id: str) -> None:
        offset = self.whole_number("offset") or 0
        found = await self.in_thread(
            detail.partitions, self.batch, int(execution_id), int(step_id), offset, self.page_size
        )
        self.render("batch_partitions.html", offset=offset, size=self.page_size, **found)
