"""The items that an execution has skipped: a list to search, and one item whole."""

from functools import partial
from typing import Any

from batch_celery.errors import NotFound
from batch_celery.flower import detail
from batch_celery.flower.guards import Page
from batch_celery.items.files.export.exporting import reason
from batch_celery.queries import timeline
from batch_celery.queries.skip_search import SkipSearch


class SkipsPage(Page):
    """A page whose query is a search for skipped items."""

    def filters(self) -> dict[str, Any]:
        texts = {name: self.get_query_argument(name, "") for name in ("search", "step", "source", "error")}
        return {**texts, "unit": self.whole_number("unit")}

    def search(self, execution_id: str, given: dict[str, Any]) -> SkipSearch:
        record = self.batch.execution(int(execution_id)).record
        return SkipSearch(record, given["step"], given["source"], given["error"], given["search"], given["unit"])


class Skips(SkipsPage):
    async def get(self, execution_id: str) -> None:
        given, offset = self.filters(), self.whole_number("offset") or 0
        found = await self.in_thread(self._read, execution_id, given, offset)
        again = partial(self.link, "executions", execution_id, "skips", **given)
        self.render("batch_skips.html", given=given, again=again, size=self.page_size, reason=reason, **found)

    def _read(self, execution_id: str, given: dict[str, Any], offset: int) -> dict[str, Any]:
        search, size = self.search(execution_id, given), self.page_size
        with self.batch.repository.read() as connection:
            kinds = search.kinds(connection)
            ids, offset, count = search.page(connection, size, offset)
            return {
                "record": search.record,
                "kinds": kinds,
                "count": count,
                "offset": offset,
                "skips": search.items(connection, ids, detail.SKIP_CHARACTERS),
                "units": timeline.steps(connection, search.record, [given["unit"]]) if given["unit"] else [],
            }


class Skip(Page):
    async def get(self, execution_id: str, skip_id: str) -> None:
        self.render("batch_skip.html", **await self.in_thread(self._read, int(execution_id), int(skip_id)))

    def _read(self, execution_id: int, skip_id: int) -> dict[str, Any]:
        record = self.batch.execution(execution_id).record
        with self.batch.repository.read() as connection:
            if not (found := SkipSearch(record).items(connection, [skip_id])):
                raise NotFound(f"Execution {execution_id} has no skipped item with the id {skip_id}.")
        return {"record": record, "skip": found[skip_id]}
