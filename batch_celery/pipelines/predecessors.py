"""Whether a run that somebody else launched came after the jobs that its member has waited for."""

from __future__ import annotations

from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING

from batch_celery.pipelines.ledger import DependencyState, Need, Node
from batch_celery.pipelines.store import evaluation_units

if TYPE_CHECKING:
    from batch_celery.pipelines.turn import Turn


def late(turn: Turn, member: Node, moment: datetime) -> str | None:
    """The name of a dependency that had not been met by `moment`."""
    ledger = turn.ledger

    def ended_later(execution_id: int | None) -> bool:
        found = None if execution_id is None else evaluation_units.find_execution(turn.connection, execution_id)
        return found is not None and found.ended_at is not None and found.ended_at > moment

    @cache
    def finished_later(node: Node, alone: bool) -> bool:
        own = ended_later(node.execution_id) if node.kind == "job" and node.runs else unmet(node) is not None
        below = () if alone or not node.children else ledger.nodes.find("parent_id", node.id)
        return own or any(finished_later(child, False) for child in below)

    def met_later(need: Need) -> bool:
        if need.required_id is None:
            return ended_later(need.found_execution_id)
        return finished_later(ledger.nodes[need.required_id], turn.rules.judge.spec(need)["wait"] == "job_final")

    def unmet(node: Node) -> str | None:
        ignored = ledger.ignored_by(node)
        for declarer in ledger.lineage(node):
            needs = ledger.needs.find("member_id", declarer.id)
            met = [need for need in needs if need.state is DependencyState.FULFILLED and need.id not in ignored]
            later = [need for need in met if met_later(need)]
            if later and (later == met or not turn.plan[declarer.key]["any"]):
                return later[0].found
        return None

    return unmet(member)
