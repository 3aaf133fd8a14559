"""One execution."""

from batch_celery.flower import detail
from batch_celery.flower.guards import Page
from batch_celery.flower.pages import pipeline


class Execution(Page):
    async def get(self, execution_id: str) -> None:
        found = await self.in_thread(detail.execution, self.batch, int(execution_id))
        if found["is_pipeline"]:
            await pipeline.show(self, int(execution_id), found)
        else:
            self.render("batch_execution.html", **found)
