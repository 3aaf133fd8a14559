"""Follows an execution until it ends, the user interrupts, or the command's own worker dies."""

import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from batch_celery.api.execution import Execution
from batch_celery.cli import documents, progress
from batch_celery.cli.own_worker import OwnWorker, serves_another
from batch_celery.cli.session import Session
from batch_celery.engine import errands
from batch_celery.engine.extensions import errands_of
from batch_celery.errors import BatchError, InvalidAction, RepositoryUnavailable
from batch_celery.model.nodes import NodeStatus
from batch_celery.model.raising import contextmanager
from batch_celery.model.results import message_of
from batch_celery.pipelines import PipelineExecution
from batch_celery.queries.obstacles import Obstacles

_POLL = 0.1
_OBSTACLE_INTERVAL = 1.0
_WORKER_START = 15.0


class WorkerDied(BatchError):
    def __init__(self, message: str, execution_id: int) -> None:
        super().__init__(message)
        self.execution_id = execution_id


@dataclass
class Interrupt:
    asked: bool = False


@contextmanager
def interruptible() -> Iterator[Interrupt]:
    """Record the first Ctrl-C or SIGTERM rather than raise it.

    Otherwise it could come just after a launch, and the user would never learn the execution's id.
    """
    interrupt = Interrupt()

    def handle(*_: object) -> None:
        if interrupt.asked:
            raise KeyboardInterrupt
        interrupt.asked = True

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupt
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def follow(session: Session, execution: Execution, interrupt: Interrupt, worker: OwnWorker | None = None) -> None:
    """Return when the execution has ended.

    An interrupt stops the execution if the command's own `worker` runs it. With no such worker, it only ends the
    following.
    """
    try:
        _watch(session, execution, interrupt, worker)
        if worker is not None:
            _wait_for_signals(session, worker)
    except KeyboardInterrupt:
        if worker is None:
            raise
        worker.kill()
        raise WorkerDied(
            f"Killed the worker of execution {execution.id}. {_restart_hint(session, execution)}", execution.id
        ) from None


def _wait_for_signals(session: Session, worker: OwnWorker) -> None:
    """The worker ends with the command, and there may be no other to send them."""
    repository = session.batch.repository
    wanted = errands_of(repository.extensions, {name: session.batch.jobs[name] for name in worker.jobs}, every=False)

    def unsent() -> set[int]:
        with repository.read() as connection:
            return {*errands.due(connection, wanted), *errands.running(connection, wanted)}

    awaited = unsent() if wanted else set()
    while awaited and worker.alive:
        time.sleep(_POLL)
        awaited &= unsent()


def _restart_hint(session: Session, execution: Execution) -> str:
    restart = session.celery("batch", "restart", execution.id, *session.worker_option)
    return f"What it committed is kept. To go on: {restart}"


def _watch(session: Session, execution: Execution, interrupt: Interrupt, worker: OwnWorker | None) -> None:
    reporter = _WaitReporter(session, execution, _WORKER_START if worker else 0.0)
    stopping = False
    with progress.showing(session.out) as shown:
        while worker is not None or not interrupt.asked:
            began, died = time.monotonic(), worker is not None and not worker.alive
            try:
                if interrupt.asked and not stopping:
                    with suppress(InvalidAction):  # It has ended just now.
                        execution.stop()
                    stopping = True
                    session.out.say("Stopping at the next commit. Press Ctrl-C again to kill the worker.", "yellow")
                running = execution.status.is_running
                shown.update(execution)
                if not running:
                    return
                reporter.check()
            except RepositoryUnavailable as error:
                reporter.report({"outage": f"{message_of(error)} Still trying."})
            if died and worker is not None:
                raise WorkerDied(
                    f"The worker ended before execution {execution.id} did. {_restart_hint(session, execution)}\n"
                    f"The end of its log:\n{worker.log_tail()}",
                    execution.id,
                )
            # Sleep ten times as long as the queries took, up to a second, so that following a large job adds little
            # load.
            time.sleep(min(max(_POLL, 10 * (time.monotonic() - began)), 10 * _POLL))


def is_orphan(execution: Execution, interrupt: Interrupt) -> bool:
    """Whether no live process can go on with this running execution.

    A node that was just killed still looks alive. So this waits until a node sends a new heartbeat, or none is left.
    """
    record, first_seen = execution.record, dict[str, object]()
    queues = {step.get("queue") for step in execution.graph["steps"].values()}
    while not interrupt.asked and execution.status.is_running:
        nodes = [
            node
            for node in execution.batch.nodes()
            if node.status is NodeStatus.ACTIVE
            and not serves_another(node.name, execution.id)
            and (node.id == record.runner or any(node.can_run(record.job_name, queue) for queue in queues))
        ]
        if not nodes:
            return True
        if any(first_seen.setdefault(node.id, node.heartbeat_at) != node.heartbeat_at for node in nodes):
            return Obstacles(execution.batch.repository, record).lacks_a_worker() and record.runner is None
        time.sleep(_POLL)
    return False


class _WaitReporter:
    """Prints each reason why the execution waits. It repeats one only if that went away and came back."""

    def __init__(self, session: Session, execution: Execution, delay: float) -> None:
        self._session, self._execution = session, execution
        self._due = time.monotonic() + delay
        self._reported: set[str] = set()

    def check(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _OBSTACLE_INTERVAL
            # Leave out members that only wait for other members, since that is normal.
            pipeline = PipelineExecution.of(self._execution)
            sentences = documents.with_app_name(
                self._session, pipeline.obstacles if pipeline else self._execution.waiting_for
            )
            # Digits are left out of the key, so that a changed count of seconds is not a new reason.
            self.report({"".join(c for c in sentence if not c.isdigit()): sentence for sentence in sentences})

    def report(self, sentences: dict[str, str]) -> None:
        for key, sentence in sentences.items():
            if key not in self._reported:
                self._session.out.say(sentence, "yellow")
        self._reported = set(sentences)
