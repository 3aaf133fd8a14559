"""The grid of schedules, one schedule, and one backfill."""

from datetime import date
from typing import Any

from tornado import web

from batch_celery.flower import schedules
from batch_celery.flower.guards import Page


class _Page(Page):
    tab = "Schedules"

    def day(self, name: str) -> date | None:
        if not (text := self.get_query_argument(name, "")):
            return None
        try:
            if 1970 <= (day := date.fromisoformat(text)).year < 8000:
                return day
        except ValueError:
            pass
        self.refuse(400, f"{name} must be a date such as 2026-11-30, but is {text[:50]!r}.")
        raise web.Finish

    def show(self, template: str, found: dict[str, Any], **query: object) -> None:
        """`query` is that of this page, for its links to the next."""
        paging = {"offset": self.whole_number("offset") or 0, "size": self.page_size, "query": query}
        self.render(template, signs=schedules.SIGNS, **paging, **found)


class Grid(_Page):
    async def get(self) -> None:
        self.show("batch_schedules.html", await self.in_thread(schedules.grid, self.batch, self.day("until")))


class Schedule(_Page):
    async def get(self) -> None:
        job, name = (self.get_query_argument(each, "", strip=False) for each in ("job", "name"))
        until, day = self.day("until"), self.day("day")
        found = await self.in_thread(schedules.one, self.batch, job, name, until, day)
        self.show("batch_schedule.html", found, job=job, name=name, until=until, day=day)


class Backfill(_Page):
    async def get(self, backfill_id: str) -> None:
        self.show("batch_backfill.html", await self.in_thread(schedules.backfill, self.batch, int(backfill_id)))
