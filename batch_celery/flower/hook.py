"""The one place that patches Flower, which has no plugin API. tests/flower/test_hook.py pins what it relies on.

Once Flower is installed, Celery imports it for every command. So the pages load only when a server really starts.
"""

import logging
import sys
from functools import wraps
from typing import Any

log = logging.getLogger("batch_celery")

_FAILURE = "Flower runs without its Batch section, which could not be attached: %s: %s"


def install() -> None:
    """Have every Flower attach the section just before it starts to serve."""
    try:
        flower = sys.modules["flower.app"].Flower
        start = flower.start
    except AttributeError as error:
        log.warning(_FAILURE, type(error).__name__, f"{error}. Install batch-celery with its [flower] extra.")
        return
    if getattr(start, "attaches_batch", False):
        return

    @wraps(start)
    def attach_and_start(application: Any, *args: Any, **options: Any) -> Any:
        try:
            _attach(application)
        except Exception as error:
            log.warning(_FAILURE, type(error).__name__, error)
        return start(application, *args, **options)

    attach_and_start.attaches_batch = True  # type: ignore[attr-defined]
    flower.start = attach_and_start


def _attach(application: Any) -> None:
    from batch_celery.api.batch import BaseBatch
    from batch_celery.flower import lost_tasks, routes, theme

    # All that can fail comes before the first change, so that a failure leaves Flower as it was.
    batch = BaseBatch.of(application.capp)
    loader = theme.Loader(application.settings["template_path"])
    handlers = routes.routes(batch, application.reverse_url("main"))
    application.add_handlers(".*", handlers)  # Tornado tries these before the routes that Flower gave it.
    application.settings["template_loader"] = loader
    lost_tasks.watch(batch, application.events.state)
