"""The workers, and the work that waits for them."""

from typing import Any

from batch_celery.flower.guards import Page
from batch_celery.model.nodes import NodeStatus
from batch_celery.queries import backlog
from batch_celery.repository.columns import clock


class Nodes(Page):
    tab = "Nodes"

    async def get(self) -> None:
        self.render("batch_nodes.html", **await self.in_thread(self._read))

    def _read(self) -> dict[str, Any]:
        nodes = self.batch.nodes()
        work = backlog.waiting_work(self.batch.repository, nodes)
        with self.batch.repository.read() as connection:
            now = clock(connection)
        # A worker that drains, or has lost its broker, takes nothing new. It still runs what it has.
        live = [node for node in nodes if node.is_worker and node.status is not NodeStatus.UNREACHABLE]
        return {"nodes": nodes, "live": live, "work": work, "now": now}
