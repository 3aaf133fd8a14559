"""The partitions of one step."""

from functools import partial

from batch_celery.flower import detail
from batch_celery.flower.guards import Page
from batch_celery.queries.timeline import PartitionFilter


class Partitions(Page):
    async def get(self, execution_id: str, step_id: str) -> None:
        offset, size = self.whole_number("offset") or 0, self.page_size
        chosen = PartitionFilter(self.get_query_argument("status", "").upper(), self.get_query_argument("search", ""))
        found = await self.in_thread(
            detail.partitions, self.batch, int(execution_id), int(step_id), chosen, offset, size
        )
        again = partial(self.link, "executions", execution_id, "steps", step_id, **chosen._asdict())
        self.render("batch_partitions.html", offset=offset, size=size, chosen=chosen, again=again, **found)
