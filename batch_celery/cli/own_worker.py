"""`--workers N`: an ordinary Celery worker that lives as long as the command."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from celery.exceptions import OperationalError

from batch_celery.cli import guard
from batch_celery.cli.session import Session
from batch_celery.dispatch import config, messages, routing
from batch_celery.errors import BatchError, ConfigurationError
from batch_celery.model.settings import DATABASE
from batch_celery.model.text import redact
from batch_celery.pipelines.definition.plan import plan_of

_TAIL_BYTES = 4_000
_NAME = "batch-run"


def use_database_mode() -> None:
    """Call this before the launch. The worker reads no broker, so its units must not be sent to one."""
    os.environ["BATCH_MODE"] = DATABASE


def jobs_within(session: Session, names: Iterable[str]) -> list[str]:
    """These jobs, their child jobs and their members. The worker can run only what this same app defines."""
    found = list(names)
    for name in found:
        if name not in session.batch.jobs:
            session.graph(name)
            raise ConfigurationError(
                f"--workers needs the code of job {name!r}, which this app does not define. Name the app that does "
                "with -A, or leave the job to its own workers."
            )
        children = {step["job"] for step in session.graph(name)["steps"].values() if "job" in step}
        plan = plan_of(session.graph(name))
        children |= {member["definition"] for member in plan.values() if member["kind"] == "job"}
        found += children.difference(found)
    return found


def check(session: Session, jobs: Iterable[str]) -> None:
    """Refuse, before anything is launched, a setup in which the worker would hang without a message."""
    jobs_within(session, jobs)
    if config.has_broker(session.app) and session.app.conf.worker_send_task_events:
        with session.app.connection_for_write() as connection:
            try:
                connection.ensure_connection(max_retries=0)
            except OperationalError as error:
                raise BatchError(
                    f"The broker {connection.as_uri()} cannot be reached, and a worker of this app must send its "
                    f"events there. Start it, or turn worker_send_task_events off. The cause: {error}"
                ) from None


def serves_another(node_name: str, execution_id: int) -> bool:
    """Whether a node is the worker of a command that runs some other execution."""
    found = re.match(rf"{_NAME}-(\d+)-\d+@", node_name)
    return found is not None and int(found[1]) != execution_id


class OwnWorker:
    """Runs `jobs`, or only one execution of them.

    It takes no other work, because it ends with the command and would leave that work unfinished.
    """

    def __init__(self, session: Session, slots: int, jobs: Iterable[str], execution_id: int | None = None) -> None:
        names = self.jobs = jobs_within(session, jobs)
        queues = {step["queue"] for name in names for step in session.graph(name)["steps"].values() if "queue" in step}
        queues.add(routing.default_queue(session.app, messages.BROKER_TASK))
        self._command = [sys.executable, "-m", "celery", *session.app_option, "--workdir", os.getcwd(), "--quiet"]
        self._command += ["worker", *session.preload_options, f"--concurrency={slots}", "--loglevel=WARNING"]
        self._command += [
            f"--hostname={_NAME}-{execution_id or 'any'}-{os.getpid()}@%h",
            f"--queues={','.join(sorted(queues))}",
        ]
        self._command += ["--without-mingle", "--without-gossip"]
        if config.has_broker(session.app) and not session.app.conf.worker_send_task_events:
            # Celery's heartbeat is an event, and a worker that cannot send one takes no work.
            self._command.append("--without-heartbeat")
        self._environment = os.environ | {
            # It consumes no message from the user's broker, while its steps can still send tasks there.
            "CELERY_BROKER_READ_URL": f"{config.SCHEME}://",
            "_BATCH_CELERY_SCOPE": json.dumps({"jobs": names, "execution": execution_id}),
        }

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile("a+b")
        # In a session of its own, so that Ctrl-C reaches only the command, which then stops the job in order.
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", guard.__file__, *self._command],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=self._environment,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_: object) -> None:
        assert self._guard.stdin is not None
        self._guard.stdin.close()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            self._guard.wait(guard.GRACE + 1)
        self.kill()
        self._log.close()

    def kill(self) -> None:
        # Kill the group even if the guard has ended. Something else may have killed the guard alone.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.wait()

    @property
    def alive(self) -> bool:
        return self._guard.poll() is None

    def log_tail(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return redact(self._log.read().decode(errors="replace").strip())
