"""The sweep, which recovers the units of nodes that are gone. Every node sweeps; none is in charge."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.cluster.failure_detector import FailureDetector
from batch_celery.db import connections
from batch_celery.db.faults import Busy
from batch_celery.engine import admission, recovery, sleeping, stopping
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import Unit, find_units
from batch_celery.errors import RepositoryUnavailable, Superseded
from batch_celery.model.nodes import Node
from batch_celery.model.results import describe
from batch_celery.model.settings import DATABASE, LOCAL
from batch_celery.repository.schema import IS_PLACED, Phase, stop_requests, units

log = logging.getLogger("batch_celery")

_COLUMNS = (units.c.node_id, units.c.phase, units.c.handler, units.c.pid, units.c.job_name, units.c.queue)
_HOLDING, _ADMIT, _WAKE, _STOP = "holding", "admit", "wake", "stop"
"""The kinds of row that a sweep reads. A holding has the `_COLUMNS`. Any other kind only says that this is due."""


def _holdings(*conditions: sa.ColumnElement[bool] | sa.TextClause) -> "sa.Select[*tuple[Any, ...]]":
    return sa.select(sa.literal(_HOLDING), *_COLUMNS).where(*conditions).distinct()


def _due(kind: str, is_due: sa.ColumnElement[bool]) -> "sa.Select[*tuple[Any, ...]]":
    return sa.select(sa.literal(kind), *(sa.null() for _ in _COLUMNS)).where(is_due)


# PostgreSQL expects many placed units in a large plan, and would scan the table. For a minimum it takes the index.
_IS_ANY_PLACED = sa.select(sa.func.min(units.c.node_id)).where(IS_PLACED).correlate(None).scalar_subquery().is_not(None)
_IN_MAIN = (
    _holdings(units.c.phase == Phase.RUNNING, units.c.node_id.is_not(None)),
    _holdings(IS_PLACED, _IS_ANY_PLACED),
    # Of the other units, only those of a job.run belong to a node. Naming the handler keeps the rest unread.
    _holdings(units.c.phase.in_([Phase.READY, Phase.SLEEPING, Phase.HELD]), units.c.handler == LOCAL),
    _due(_ADMIT, admission.IS_DUE),
    _due(_WAKE, sleeping.IS_DUE),
)
# One statement for all, so that an idle node's sweep costs little.
_WITHOUT_STOPS: sa.Executable = sa.union_all(*_IN_MAIN)
_WITH_STOPS: sa.Executable = sa.union_all(*_IN_MAIN, _due(_STOP, sa.exists(stop_requests.select())))


class _Holding(NamedTuple):
    """Stands for all the units that one node runs, or has placed on it, and that agree in these columns."""

    node_id: str
    phase: str
    handler: str
    pid: int
    job_name: str
    queue: str | None


class Sweep:
    """One pass. `steadiness` and `runners_only` are those of its `FailureDetector`."""

    def __init__(self, repository: Repository, steadiness: Callable[[], float], *, runners_only: bool = False) -> None:
        self.repository, self.runners_only = repository, runners_only
        self._detector = FailureDetector(repository, steadiness, runners_only=runners_only)
        self.running: set[tuple[str, int]] = set()
        """The node and process of every running unit."""

    @property
    def again_in(self) -> float | None:
        """In how many seconds to sweep again, if a node will count as dead before the next regular pass."""
        return self._detector.again_in

    def run(self) -> "Sweep":
        self.repository.dying_processes.evict_dead()
        # Units are read before nodes. A node registers before it claims, so an owner that is missing has really gone.
        holdings, stops, due = self._read()
        self.running = {(each.node_id, each.pid) for each in holdings if each.phase == Phase.RUNNING}
        present = self._detector.remove_dead()
        holdings = [each for each in holdings if each.handler == LOCAL or not self.runners_only]
        self._recover_from_lost_owners({each.node_id for each in holdings}, present)
        self._lift_useless_placements(holdings, present)
        stopping.apply_requests(self.repository, stops)
        if _ADMIT in due:
            admission.run(self.repository)
        if _WAKE in due:  # A node learns of a sleeping unit when it polls, which a busy one seldom does.
            with suppress(Busy):
                sleeping.wake_due(self.repository)
        return self

    def _read(self) -> tuple[list[_Holding], list[int], set[str]]:
        """The holdings, the stop requests, and the kinds of row that were read."""
        repository = self.repository
        is_one_database = repository.live is repository.main
        with repository.read() as connection:
            rows = connection.execute(_WITH_STOPS if is_one_database else _WITHOUT_STOPS).all()
            holdings = [_Holding(*row[1:]) for row in rows if row[0] == _HOLDING and row.node_id is not None]
            due = {row[0] for row in rows}
            stops = stopping.requests(repository, connection) if _STOP in due or not is_one_database else []
        return holdings, stops, due

    def _recover_from_lost_owners(self, node_ids: set[str], present: dict[str, Node]) -> None:
        processes = {connections.process_of(node_id) for node_id in present}
        for node_id in node_ids:
            if (node := present.get(node_id)) is None:
                # A process that has joined again under a new id keeps its connections.
                if connections.process_of(node_id) not in processes:
                    self.repository.main.evict(node_id)
                self._recover(node_id, "is gone")
            elif self._detector.has_died(node):
                self._recover(node_id, "lost its database session and stopped its heartbeat", only_transferable=True)

    def _lift_useless_placements(self, holdings: list[_Holding], present: dict[str, Node]) -> None:
        """Let any node take the ready units that are placed on a node which cannot run them."""
        for holding in holdings:
            if holding.phase == Phase.READY and holding.handler == DATABASE:
                node = present.get(holding.node_id)
                if node is None or not node.can_run(holding.job_name, holding.queue) or self._detector.has_died(node):
                    with suppress(Busy):
                        self.repository.transact(partial(_lift_placements, holding), wait=False)

    def _recover(self, node_id: str, what_happened: str, *, only_transferable: bool = False) -> None:
        # Ending one unit of a dead job.run can queue another for it.
        while owned_units := self._owned_by(node_id, only_transferable):
            recovered = [self._lose(unit, f"node {unit.node_name or node_id} {what_happened}") for unit in owned_units]
            if not all(recovered):
                return

    def _owned_by(self, node_id: str, only_transferable: bool) -> list[Unit]:
        kept = sa.and_(units.c.phase.in_([Phase.READY, Phase.SLEEPING, Phase.HELD]), units.c.handler == LOCAL)
        owned = sa.or_(units.c.phase == Phase.RUNNING, kept)
        with self.repository.read() as connection:
            found = find_units(connection, owned, units.c.node_id == node_id)
        return [unit for unit in found if unit.transferable or not only_transferable]

    def _lose(self, unit: Unit, reason: str) -> bool:
        lose = partial(recovery.owner_lost, unit=unit, reason=reason, runner_gone=unit.handler == LOCAL)
        try:
            failure = self.repository.transact(lose, wait=False)
        except (Busy, Superseded):
            return False
        except RepositoryUnavailable:
            raise
        except Exception as error:
            # Every sweep on every node would meet this error again, so raising it would end recovery for the whole
            # cluster.
            log.error("%s lost its owner, and cannot be recovered: %s", unit, describe(error))
            return False
        if failure is None:
            log.warning("%s lost its owner: %s.", unit, reason)
        else:
            # No task is left to fail. Error trackers make an event of each ERROR.
            log.error("%s", failure.message)
        return True


def _lift_placements(holding: _Holding, tx: RepositoryTransaction) -> None:
    same = {name: getattr(holding, name) for name in ("phase", "handler", "node_id", "job_name", "queue")}
    tx.wakes_nodes = bool(tx.connection.execute(units.update().filter_by(**same).values(node_id=None)).rowcount)
