import contextlib
import json
import os
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.dispatch.conftest import monitor  # noqa: F401
from tests.monitoring import journal
from tests.support.processes import ROOT, Process
from tests.support.waiting import wait_until
from tests.support.workers import Worker, Workers

APP = "tests.monitoring.app"


@dataclass
class Shop:
    batch: object
    worker: Worker
    folder: Path
    env: dict

    def seen(self, topic, **wanted):
        return journal.read(self.folder, topic, **wanted)

    def has_ended(self, task_id):
        return wait_until(lambda: self.seen("ended", task_id=task_id), what="the task's last signal")[0]["state"]

    def request(self, *words):
        """Launch, run or restart in a process that has Sentry and a span. This process has neither."""
        env = os.environ | self.env | {"PYTHONPATH": str(ROOT)}
        log_path = self.folder / f"request-{uuid.uuid4().hex[:8]}.log"
        process = Process([sys.executable, "-m", APP, *words], log_path, forked=True, env=env, cwd=self.folder)
        try:
            assert process.wait(60) == 0, process.log()
        finally:
            process.kill()
        return self.batch.execution(int(process.log().split()[-1]))


@pytest.fixture(scope="module", params=["broker", "database"])
def shop(request, redis_server, tmp_path_factory):
    """A worker of the app. Only in broker mode does it have OpenTelemetry's instrumentation of Celery."""
    from tests.monitoring.app import make

    folder = tmp_path_factory.mktemp("shop")
    (folder / "results").mkdir()
    settings = [redis_server.start().create_database(), f"sqlite:///{folder}/shop.sqlite3", request.param]
    env = {"SHOP": json.dumps(settings)}
    with contextlib.closing(make(*settings, folder)) as batch, batch.app, Workers(folder) as workers:
        worker = workers.start(APP, env=env, args=["-E"], forked=True)
        yield Shop(batch, worker, folder, env)
