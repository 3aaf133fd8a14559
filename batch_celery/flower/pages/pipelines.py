"""The list of pipelines' runs."""

from batch_celery.flower import pipelines
from batch_celery.flower.guards import Page


class Pipelines(Page):
    tab = "Pipelines"

    async def get(self) -> None:
        before = self.whole_number("before")
        runs = await self.in_thread(pipelines.runs, self.batch, before, self.page_size + 1)
        self.render("batch_pipelines.html", runs=runs[: self.page_size], more=len(runs) > self.page_size, before=before)
