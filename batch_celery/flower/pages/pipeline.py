"""One run of a pipeline. It has the address of an execution, so that page hands over to this one."""

from typing import Any

from batch_celery.flower import pipelines
from batch_celery.flower.guards import Page


async def show(page: Page, execution_id: int, found: dict[str, Any]) -> None:
    """`found` is what the page of any execution shows."""
    page.tab = "Pipelines"
    offset, size = page.whole_number("offset") or 0, page.page_size
    found |= await page.in_thread(pipelines.members, page.batch, execution_id, found["obstacles"], offset, size)
    page.render("batch_pipeline.html", offset=offset, size=size, **found)
