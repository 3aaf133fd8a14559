"""The address of every page and action."""

import re
from pathlib import Path
from typing import Any

from tornado import web

from batch_celery.api.batch import BaseBatch
from batch_celery.dispatch import config
from batch_celery.flower import metrics
from batch_celery.flower.actions import action, controls, launch, members
from batch_celery.flower.actions import schedules as schedule_actions
from batch_celery.flower.guards import Missing, Page
from batch_celery.flower.pages import (
    execution,
    executions,
    jobs,
    nodes,
    overview,
    partitions,
    pipelines,
    schedules,
    skip_downloads,
    skips,
)

_ID = "([0-9]{1,18})"
_EXECUTION = f"/executions/{_ID}"

PAGES: dict[str, type[Page]] = {
    "": overview.Overview,
    "/executions": executions.Executions,
    _EXECUTION: execution.Execution,
    f"{_EXECUTION}/steps/{_ID}": partitions.Partitions,
    f"{_EXECUTION}/skips": skips.Skips,
    f"{_EXECUTION}/skips/{_ID}": skips.Skip,
    f"{_EXECUTION}/skips/report": skip_downloads.Report,
    f"{_EXECUTION}/skips/records/(text|xlsx)": skip_downloads.Records,
    "/nodes": nodes.Nodes,
    # Pipelines and schedules
    "/pipelines": pipelines.Pipelines,
    **{f"{_EXECUTION}/{name}": each for name, each in members.ACTIONS.items()},
    "/schedules": schedules.Grid,
    "/schedules/one": schedules.Schedule,
    "/schedules/pause": schedule_actions.Pause,
    "/schedules/resume": schedule_actions.Resume,
    "/schedules/backfill": schedule_actions.BeginBackfill,
    f"/backfills/{_ID}": schedules.Backfill,
    f"/backfills/{_ID}/stop": schedule_actions.StopBackfill,
    # Jobs and their executions' actions
    "/jobs": jobs.Jobs,
    "/jobs/launch": launch.LaunchJob,
    f"{_EXECUTION}/stop": controls.Stop,
    f"{_EXECUTION}/restart": controls.Restart,
    f"{_EXECUTION}/abandon": controls.Abandon,
    "/receipts/([0-9a-f-]{1,64})": action.Receipt,
}
"""By their paths under /batch. A name goes in the query, since proxies rewrite the slashes and dots of a path."""


class Static(web.StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        self.set_header("Cache-Control", "no-cache")  # Or a browser would keep the old script after an upgrade.


def routes(batch: BaseBatch, root: str) -> list[Any]:
    """`root` is Flower's own address, with any url_prefix and a final slash."""
    home, shared = re.escape(f"{root}batch"), {"batch": batch, "home": f"{root}batch"}
    found: list[Any] = [
        *((f"{home}{path}/?", page, shared) for path, page in PAGES.items()),
        (f"{home}/static/(.*)", Static, {"path": str(Path(__file__).with_name("static"))}),
        (f"{home}/.*", Missing, shared),
        (re.escape(f"{root}metrics"), metrics.Metrics, {"exporter": metrics.Exporter(batch)}),
    ]
    if not config.has_broker(batch.app):  # Flower's own page would be an error.
        found.append(
            (re.escape(f"{root}broker"), web.RedirectHandler, {"url": f"{root}batch/nodes", "permanent": False})
        )
    return found
