"""One run of a pipeline, or one of its members. It has the address of an execution, so that page hands over."""

from typing import Any

from batch_celery.flower import member_graph, pipelines
from batch_celery.flower.actions.members import ACTIONS
from batch_celery.flower.guards import Page


async def show(page: Page, execution_id: int, found: dict[str, Any]) -> None:
    """`found` is what the page of any execution shows."""
    page.tab = "Pipelines"
    choice = pipelines.Choice(
        member=page.get_query_argument("member", "", strip=False),
        status=page.get_query_argument("status", ""),
        first=page.whole_number("first"),
        last=page.whole_number("last"),
        side=page.get_query_argument("side", ""),
        search=page.get_query_argument("search", ""),
    )
    offset, size = page.whole_number("offset") or 0, page.page_size
    found |= await page.in_thread(pipelines.page, page.batch, found, choice, page.link, offset, size)
    labels = {name: action.label for name, action in ACTIONS.items()}
    found |= {"choice": choice, "offset": offset, "size": size, "style": member_graph.style, "labels": labels}
    page.render("batch_pipeline.html", **found)
