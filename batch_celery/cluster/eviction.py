"""Freeing the locks that lost owners hold in a step database.

A sweep cannot do that, since only a running step knows which database it uses. So each step does it, before it starts
and also while it runs. The latter is needed because every slot in the cluster may already be waiting for a lock of the
same frozen process.
"""

import logging
import threading
from collections.abc import Iterator

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.db import connections
from batch_celery.db.database import Database
from batch_celery.model.raising import contextmanager
from batch_celery.model.results import describe
from batch_celery.repository.schema import Phase, attempts, units
from batch_celery.repository.storage import Storage

log = logging.getLogger("batch_celery")

_LOST_OWNERS = (
    sa.select(attempts.c.node_id, attempts.c.unit_id, attempts.c.attempt)
    .join(units, units.c.id == attempts.c.unit_id)
    .where(
        units.c.phase.in_([Phase.READY, Phase.RUNNING]),
        units.c.has_step_database,
        units.c.attempt > 0,
        attempts.c.outcome == "lost",
    )
)


def evict_lost_owners(storage: Storage, database: Database) -> None:
    with storage.read() as connection:
        lost = connection.execute(_LOST_OWNERS).all()
    if not lost:
        return
    overdue = storage.settings.overdue_after
    alive = {
        connections.process_of(node.id)
        for node in nodes.survey(storage)
        if not (node.session_closed and node.silent_for > overdue)
    }
    for node_id in {row.node_id for row in lost if connections.process_of(row.node_id) not in alive}:
        database.evict(node_id)


def evict_earlier_claims(storage: Storage, database: Database, unit_id: int) -> None:
    """End the sessions of the unit's earlier claims.

    Their node may be alive. If only a pool process died, the server may not have noticed, and keeps its session.
    """
    with storage.read() as connection:
        lost = connection.execute(_LOST_OWNERS.where(attempts.c.unit_id == unit_id)).all()
    for row in lost:
        database.evict(row.node_id, claim_tag(row.unit_id, row.attempt))


def claim_tag(unit_id: int, attempt: int) -> str:
    return f"{unit_id:x}.{attempt:x}"


@contextmanager
def evicting(storage: Storage, database: Database, unit_id: int, attempt: int) -> Iterator[None]:
    """Tag the claim's sessions, and keep evicting lost owners.

    That runs in another thread, since the step's own thread may be waiting for one of their locks.
    """
    done = threading.Event()

    def watch() -> None:
        while not done.wait(storage.settings.heartbeat_interval):
            try:
                evict_lost_owners(storage, database)
            except Exception as error:
                log.debug("Could not look for lost owners in %s. %s", database, describe(error))

    threading.Thread(target=watch, name="batch-eviction", daemon=True).start()
    token = database.claim.set(claim_tag(unit_id, attempt))
    try:
        yield
    finally:
        database.claim.reset(token)
        done.set()
