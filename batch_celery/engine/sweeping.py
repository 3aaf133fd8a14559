"""Judging silent nodes, and recovering the work of those that are gone. Every node does this; none is in charge."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.db import connections
from batch_celery.db.faults import Busy
from batch_celery.engine import recovery, stopping
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import Unit, find_units
from batch_celery.errors import RepositoryUnavailable, Superseded
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.model.results import describe
from batch_celery.model.settings import DATABASE, LOCAL
from batch_celery.repository.schema import Phase, stop_requests, units

log = logging.getLogger("batch_celery")

_HOLDINGS = (
    sa.select(units.c.node_id, units.c.phase, units.c.handler, units.c.pid, units.c.job_name, units.c.queue)
    .where(units.c.phase.in_([Phase.READY, Phase.RUNNING]), units.c.node_id.is_not(None))
    .distinct()
)
_HOLDINGS_AND_STOPS: sa.Executable = sa.union_all(
    _HOLDINGS, sa.select(*(sa.null() for _ in _HOLDINGS.selected_columns)).where(sa.exists(stop_requests.select()))
)


class Sweep:
    """One pass. `steadiness` says for how long the sweeper's own heartbeat has been unbroken.

    A node is blamed only for a silence that the sweeper lived through, so a database outage evicts nobody.
    """

    def __init__(self, repository: Repository, steadiness: Callable[[], float], *, runners_only: bool = False) -> None:
        self.repository, self.steadiness, self.runners_only = repository, steadiness, runners_only
        self.steady_for = 0.0
        self.again_in: float | None = None
        """Set if a verdict is due before the next regular pass."""
        self.running: set[tuple[str, int]] = set()
        """The node and process of every running unit."""

    def run(self) -> "Sweep":
        repository = self.repository
        repository.dying_processes.evict_dead()
        # Units before nodes: a node registers before it claims, so an owner that is missing has really gone.
        with repository.read() as connection:
            rows = connection.execute(_HOLDINGS if repository.main.is_sqlite else _HOLDINGS_AND_STOPS).all()
            holdings = [row for row in rows if row.node_id is not None]
            asked = repository.main.is_sqlite or len(holdings) < len(rows)
            stops = stopping.requests(repository, connection) if asked else []
        self.running = {(row.node_id, row.pid) for row in holdings if row.phase == Phase.RUNNING}
        everyone = nodes.survey(repository)
        if any(not (self.runners_only and node.is_worker) for node in everyone):
            # Asked only now, since the reads above may have spanned an outage.
            self.steady_for = self.steadiness()
        present = {node.id: node for node in everyone if not self._removes(node)}
        processes = {connections.process_of(node_id) for node_id in present}

        holdings = [row for row in holdings if row.handler == LOCAL or not self.runners_only]
        for node_id in {row.node_id for row in holdings}:
            if (node := present.get(node_id)) is None:
                if connections.process_of(node_id) not in processes:
                    repository.main.evict(node_id)
                self._recover(node_id, "is gone")
            elif self._has_died(node):
                self._recover(node_id, "lost its database session and stopped its heartbeat", only_transferable=True)
        for row in holdings:
            if row.phase == Phase.READY and row.handler == DATABASE:
                node = present.get(row.node_id)
                if node is None or not node.can_run(row.job_name, row.queue) or self._has_died(node):
                    with suppress(Busy):
                        repository.transact(partial(_lift_placements, row), wait=False)
        stopping.apply_requests(repository, stops)
        return self

    def _silent_past(self, node: Node, limit: float) -> bool:
        return min(node.silent_for, self.steady_for) > limit

    def _has_died(self, node: Node) -> bool:
        if not node.session_closed:
            return False
        # A live node whose session was merely dropped still beats on time.
        wait = self.repository.settings.overdue_after - min(node.silent_for, self.steady_for)
        if wait >= 0:
            self.again_in = min(wait + 0.01, self.again_in or float("inf"))
        return wait < 0

    def _removes(self, node: Node) -> bool:
        repository, settings = self.repository, self.repository.settings
        if self.runners_only and node.is_worker:
            return False
        dead = repository.lock_files.is_released(node.id) or (not node.is_worker and self._has_died(node))
        if dead or self._silent_past(node, settings.remove_after):
            # Its connections first: nothing would point to the node afterwards, and it may hold an execution's lock.
            repository.main.evict(node.id)
            if nodes.remove(repository, node):
                log.warning("Removed node %s (%s), silent for %.0f s.", node.name, node.id, node.silent_for)
                repository.lock_files.forget(node.id)
                return True
        elif node.status is not NodeStatus.UNREACHABLE and self._silent_past(node, settings.unreachable_after):
            nodes.mark_unreachable(repository, node)
        return False

    def _recover(self, node_id: str, fate: str, *, only_transferable: bool = False) -> None:
        # Ending one unit of a dead job.run can queue another for it.
        while stranded := self._stranded(node_id, only_transferable):
            recovered = [self._lose(unit, f"node {unit.node_name or node_id} {fate}") for unit in stranded]
            if not all(recovered):
                return

    def _stranded(self, node_id: str, only_transferable: bool) -> list[Unit]:
        owned = sa.or_(units.c.phase == Phase.RUNNING, sa.and_(units.c.phase == Phase.READY, units.c.handler == LOCAL))
        with self.repository.read() as connection:
            found = find_units(connection, owned, units.c.node_id == node_id)
        return [unit for unit in found if unit.transferable or not only_transferable]

    def _lose(self, unit: Unit, reason: str) -> bool:
        lose = partial(recovery.lose, unit=unit, reason=reason, runner_gone=unit.handler == LOCAL)
        try:
            self.repository.transact(lose, wait=False)
        except (Busy, Superseded):
            return False
        except RepositoryUnavailable:
            raise
        except Exception as error:
            # Every node meets this unit in every sweep, so raising would end recovery for the whole cluster.
            log.error("%s lost its owner, and cannot be recovered: %s", unit, describe(error))
            return False
        log.warning("%s lost its owner: %s.", unit, reason)
        return True


def _lift_placements(holding: Any, tx: RepositoryTransaction) -> None:
    same = {name: getattr(holding, name) for name in ("phase", "handler", "node_id", "job_name", "queue")}
    tx.wakes_nodes = bool(tx.connection.execute(units.update().filter_by(**same).values(node_id=None)).rowcount)
