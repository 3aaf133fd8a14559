"""Stock Celery workers as subprocesses."""

import os
import signal
import sys
import uuid
from pathlib import Path

from tests.support.processes import ROOT, Process
from tests.support.waiting import wait_until


class Worker(Process):
    """One `celery worker` and its pool. `kill`, `freeze` and `thaw` act on all of it."""

    def __init__(self, app_module, *, env, concurrency, pool, args, cwd, log_folder, forked):
        self.name = f"worker-{uuid.uuid4().hex[:8]}@localhost"
        command = [sys.executable, "-m", "celery", "-A", app_module, "worker", "-n", self.name, "--loglevel=INFO"]
        command += [f"--concurrency={concurrency}", f"--pool={pool}", "--without-mingle", "--without-gossip", *args]
        env = os.environ | {"PYTHONUNBUFFERED": "1"} | {name: str(value) for name, value in env.items()}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
        super().__init__(command, log_folder / f"{self.name}.log", env=env, cwd=cwd, forked=forked)

    def wait_for_log(self, text, timeout=60):
        """Wait until the log has `text`, and return the log. Fails at once if the worker exits without it."""
        __tracebackhide__ = True
        wait_until(lambda: text in self.log() or not self.running, timeout, f"{self.name} to log {text!r}")
        log = self.log()
        if text not in log:
            raise AssertionError(f"{self.name} exited with {self.wait()} and never logged {text!r}:\n{log[-4000:]}")
        return log

    def wait_until_ready(self, timeout=60):
        self.wait_for_log(f"{self.name} ready.", timeout)

    def terminate(self):
        """Ask for a warm shutdown, without waiting for it."""
        self.send_signal(signal.SIGTERM)


class Workers:
    """Starts workers, and kills those that are left on `close`. They log to `folder`, and by default run in it."""

    def __init__(self, folder, *, forked=False):
        self.folder, self.forked = Path(folder), forked
        self.started = []

    def start(self, app_module, *, env=None, concurrency=1, pool="prefork", args=(), cwd=None, wait=True, forked=None):
        """Start a worker with `env` added to this process's environment. `forked` saves it importing the libraries."""
        if forked is None:
            forked = self.forked and pool != "gevent"  # which must patch the libraries before they are imported
        worker = Worker(
            app_module,
            env=env or {},
            concurrency=concurrency,
            pool=pool,
            args=args,
            cwd=cwd or self.folder,
            log_folder=self.folder,
            forked=forked,
        )
        self.started.append(worker)
        if wait:
            worker.wait_until_ready()
        return worker

    def start_many(self, count, app_module, **options):
        """Start `count` like workers side by side, and wait for them all."""
        started = [self.start(app_module, wait=False, **options) for _ in range(count)]
        for worker in started:
            worker.wait_until_ready()
        return started

    def wait_until_ready(self):
        """Wait for every worker that was started with `wait=False`."""
        for worker in self.started:
            worker.wait_until_ready()

    def close(self):
        for worker in self.started:
            worker.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
