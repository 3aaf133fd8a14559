"""`job.run`: the same claims and commits as on a worker, one unit after another in the calling thread."""

import contextvars
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial

from batch_celery.db.drivers.remote import sharing_heartbeat
from batch_celery.db.faults import Busy
from batch_celery.db.listening import ListeningSession
from batch_celery.dispatch.heartbeat import Heartbeat
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.engine import errands, offers, recovery, sleeping, stopping
from batch_celery.engine.claims import Owner
from batch_celery.engine.errands import Errands
from batch_celery.engine.extensions import errands_of
from batch_celery.engine.repository import Repository
from batch_celery.engine.sweeping import Sweep
from batch_celery.errors import InvalidAction, RepositoryUnavailable
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.raising import contextmanager
from batch_celery.model.results import STOPPED
from batch_celery.queries import execution_records, held
from batch_celery.runtime.execute import Around, run_unit
from batch_celery.runtime.transaction.step_transaction import ParticipantFactory
from batch_celery.runtime.worker_context import WorkerContext

log = logging.getLogger("batch_celery")

_SHORTEST_IDLE = 0.002
_NODE_FIELDS = {"slots": 1, "busy": 1, "jobs": (), "queues": (), "takes_default": False}


def run_here(
    repository: Repository,
    jobs: Mapping[str, JobDefinition],
    participants: Sequence[ParticipantFactory],
    around: Around,
    launch: Callable[[str], int],
) -> int:
    """Register this call as a node, call `launch` with the node's id, and run the execution that it returns."""
    with _as_node(repository, jobs, participants) as worker:
        execution_id = launch(worker.owner.node_id)
        try:
            _run_all(worker, around)
            sweep_at, told = 0.0, False
            # A step may be waiting for another run, a limit, an operator or a time.
            while (record := execution_records.get(repository, execution_id)).status.is_running:
                if time.monotonic() >= sweep_at:
                    # The holder of a permit may have died, and there may be no worker to notice.
                    recover_runners(repository)
                    sweep_at = time.monotonic() + repository.settings.heartbeat_interval
                    if not told and (told := bool(reasons := held.reasons(repository, record))):
                        log.warning("%s", " ".join(reasons))
                _idle(repository)
                _run_all(worker, around)
        except KeyboardInterrupt:
            _stop(worker, around, execution_id)
            raise
    return execution_id


def run_errands(repository: Repository, jobs: Mapping[str, JobDefinition], around: Around, *, every: bool) -> None:
    if _due(repository, errands_of(repository.extensions, jobs, every=every)):
        with _as_node(repository, jobs, ()) as worker:
            _run_all(worker, around, every_errand=every)


@contextmanager
def _as_node(
    repository: Repository, jobs: Mapping[str, JobDefinition], participants: Sequence[ParticipantFactory]
) -> Iterator[WorkerContext]:
    """The node sends heartbeats like any other, so that a job whose process is killed does not stay STARTED."""
    name = f"job.run@{socket.gethostname()}"
    shared_state = SharedState.create()
    with (
        closing(ListeningSession(repository.main)) as session,
        sharing_heartbeat(repository.main.server, shared_state.beaten_at),
    ):
        heartbeat = Heartbeat(repository, name, shared_state, session, _NODE_FIELDS.copy, is_worker=False)
        # A heartbeat tags this thread's connections with the node's id. The copied context keeps that from the caller.
        heartbeat.loop.start(contextvars.copy_context().run(heartbeat.beat))
        try:
            assert heartbeat.node_id is not None
            yield WorkerContext(repository, jobs, Owner(heartbeat.node_id, heartbeat.name, None), participants)
        finally:
            with suppress(RepositoryUnavailable):
                heartbeat.leave()
                recover_runners(repository)


def recover_runners(repository: Repository) -> None:
    """Fail the executions of `job.run` processes that have died. There may be no worker whose sweep would do it."""
    Sweep(repository, repository.main.uptime, runners_only=True).run()


def _idle(repository: Repository) -> None:
    """Wait for a poll interval, or until a sleeping unit is due. There may be no worker to wake it, or to stop it."""
    wake_in, interval = sleeping.wake_in(repository), repository.settings.poll_interval
    time.sleep(interval if wake_in is None else min(interval, max(wake_in, _SHORTEST_IDLE)))
    if wake_in is None:
        return
    with repository.read() as connection:
        stops = stopping.requests(repository, connection)
    stopping.apply_requests(repository, stops)
    if wake_in <= interval:
        with suppress(Busy):
            sleeping.wake_due(repository)


def _run_all(worker: WorkerContext, around: Around, *, every_errand: bool = False) -> None:
    """Run this node's units. There may be no worker, so it also takes the errands that come due meanwhile."""
    repository = worker.repository
    wanted = errands_of(repository.extensions, worker.jobs, every=every_errand)
    while True:
        is_done = _run_units(
            worker, around, time.monotonic() + repository.settings.poll_interval if wanted else math.inf
        )
        if due := _due(repository, wanted):
            repository.transact(partial(errands.keep_for, node_id=worker.owner.node_id, unit_ids=due))
        elif is_done:
            return


def _due(repository: Repository, wanted: Errands) -> list[int]:
    if not wanted:
        return []
    with repository.read() as connection:
        return errands.due(connection, wanted)


def _run_units(worker: WorkerContext, around: Around, until: float) -> bool:
    """Whether none is left. It starts none after the time `until`, apart from the first."""
    repository, node_id = worker.repository, worker.owner.node_id
    offer = offers.next_local(repository, node_id)
    while offer is not None:
        run_unit(worker, offer.id, offer.attempt, around)
        if time.monotonic() > until:
            return False
        offer = offers.next_local_partition(repository, node_id, offer) or offers.next_local(repository, node_id)
    return True


def _stop(worker: WorkerContext, around: Around, execution_id: int) -> None:
    with suppress(InvalidAction):
        stopping.stop(worker.repository, execution_id)
    mine = recovery.OwnerFilter(worker.owner.node_id, pid=os.getpid())
    worker.repository.transact(
        partial(recovery.recover_owned, which=mine, reason="it was interrupted", outcome=STOPPED)
    )
    _run_all(worker, around)
