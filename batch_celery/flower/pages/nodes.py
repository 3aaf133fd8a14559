"""The workers, and the work that waits for them."""

from batch_celery.flower.guards import Page
from batch_celery.queries import statistics


class Nodes(Page):
    tab = "Nodes"

    async def get(self) -> None:
        nodes, waiting = await self.in_thread(lambda: (self.batch.nodes(), statistics.waiting(self.batch.repository)))
        self.render("batch_nodes.html", nodes=nodes, waiting=waiting[0], oldest=waiting[1])
