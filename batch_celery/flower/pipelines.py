"""Gathers what the pages of pipelines show."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from batch_celery.api.batch import BaseBatch
from batch_celery.engine import definitions
from batch_celery.errors import NotFound
from batch_celery.flower import member_graph
from batch_celery.flower.member_graph import Painter, Tree
from batch_celery.model.status import Status
from batch_celery.pipelines import MemberExecution
from batch_celery.pipelines.coordinator import reading, repeating
from batch_celery.pipelines.coordinator.evaluation import HALTED
from batch_celery.pipelines.coordinator.reading import Glance
from batch_celery.pipelines.definition.plan import is_pipeline, member_keys, plan_of
from batch_celery.pipelines.rules import standing, views
from batch_celery.pipelines.rules.run_state import RunState
from batch_celery.pipelines.store import execution_rows
from batch_celery.queries import execution_records, statistics
from batch_celery.queries.execution_records import ExecutionRecord

_TROUBLED = 5
_REPAIRS = ("resume", "rerun", "ignore", "set-state", "cancel")


class Listed(NamedTuple):
    record: ExecutionRecord
    glance: Glance | None
    """None if it has been restarted."""
    latest_id: int


class Choice(NamedTuple):
    """The member that the page is about, and which members its table lists."""

    member: str = ""
    status: str = ""
    first: int | None = None
    last: int | None = None
    """The stages of the member's children."""
    side: str = ""
    """Its neighbours "before" or "after" it."""
    search: str = ""


def runs(batch: BaseBatch, before: int | None, limit: int) -> list[Listed]:
    repository = batch.repository
    graphs = [*((name, job.graph) for name, job in batch.jobs.items()), *definitions.all_registered(repository).items()]
    names = {name for name, graph in graphs if is_pipeline(graph)}
    records = execution_records.get_many(repository, statistics.newest_executions(repository, names, before, limit))
    found = []
    with repository.read() as connection:
        for _, record in sorted(records.items(), reverse=True):
            latest_id = (execution_rows.latest(connection, record.instance_id) or record).id
            is_latest = latest_id == record.id
            glance = reading.glance(repository, connection, record.instance_id, batch.jobs) if is_latest else None
            found.append(Listed(record, glance, latest_id))
    return found


def why_no_actions(batch: BaseBatch, record: ExecutionRecord, run: RunState) -> str | None:
    """An action launches members from this process. One that its code lacks would be put in ERROR."""
    with batch.repository.read() as connection:
        if (later := repeating.next_repeat(connection, record.job_name, record.instance_id)) is not None:
            return f"Some members were run again, and the pipeline goes on as execution {later.id}."
    job = batch.jobs.get(record.job_name)
    if job is None or not member_keys(run.plan) <= member_keys(plan_of(job.graph)):
        return (
            f"Flower's copy of the code lacks {'members of ' * (job is not None)}this pipeline, so it cannot act on "
            "members. Start Flower with the workers' code. Stopping and restarting work without it."
        )
    return None


def page(
    batch: BaseBatch, found: dict[str, Any], choice: Choice, link: Callable[..., str], offset: int, limit: int
) -> dict[str, Any]:
    """`found` is what the page of any execution shows."""
    record = found["record"]
    run = reading.whole(batch.repository, record.instance_id, batch.jobs)
    tree = Tree(views.every(run))
    if not tree.at:
        return {"chosen": None, "is_over": record.status in (Status.COMPLETED, Status.ABANDONED)}
    if (chosen := tree.at.get(choice.member)) is None:
        raise NotFound(f"Execution {record.id} has no member {choice.member[:200]!r}.")
    below, listed = tree.below(chosen.path), _listed(tree, choice)
    if len(listed) > limit:
        listed.sort(key=lambda member: (not member.needs_help, member.state.is_closed, member.status != "RUNNING"))
    refusal = why_no_actions(batch, record, run)

    def offers(member: MemberExecution) -> list[str]:
        known = run.at(member.path)
        return [] if refusal or known is None else standing.actions(run, known)

    here, outside = partial(link, "executions", record.id), partial(link, "executions")
    painters = [Painter(tree, here, outside, downwards=downwards) for downwards in (False, True)]
    has_neighbours = chosen.path and (chosen.dependencies or member_graph.requiring(tree, chosen))
    troubled = [member for member in below if member.needs_help]
    in_table = tuple(f" waits for {text.rstrip('.')}." for member in tree.at.values() for text in member.waiting_for)
    is_blocked = any(each.needs_help for each in tree.at.values()) and not standing.can_rerun(run, run.root)
    is_halted = record.error is not None and record.error.type == HALTED
    return {
        "chosen": chosen,
        "offers": offers(chosen),
        "refusal": refusal,
        "is_over": run.root.state.is_closed and not record.status.is_running,
        "obstacles": [text for text in found["obstacles"] if not text.endswith(in_table)],
        # What halted it may have changed since. The members say how things stand now.
        "errors": [each for each in found["errors"] if each.type != HALTED or not troubled or found["next_id"]],
        "actions": [each for each in found["actions"] if each != "restart" or not (is_halted and is_blocked)],
        "troubled": [(each, [name for name in offers(each) if name in _REPAIRS]) for each in troubled[:_TROUBLED]],
        "troubled_count": len(troubled),
        "inside": [painter.inside(chosen.path) for painter in painters] if below else [],
        "around": [painter.around(chosen) for painter in painters] if has_neighbours else [],
        "members": listed[offset : offset + limit],
        "listed": len(listed),
        "count": len(below),
        "closed": sum(member.state.is_closed for member in below),
        "statuses": Counter((member.status, member_graph.style(member)) for member in below),
    }


def _listed(tree: Tree, choice: Choice) -> list[MemberExecution]:
    members = tree.below(choice.member)
    if choice.side:
        neighbours = member_graph.required_by if choice.side == "before" else member_graph.requiring
        members = neighbours(tree, tree.at[choice.member])
    elif choice.first is not None and choice.last is not None:
        stages = tree.stages(choice.member)
        members = [each for each in tree.children[choice.member] if choice.first <= stages[each.path] <= choice.last]
    search = choice.search.casefold()
    return [each for each in members if choice.status in ("", each.status) and search in each.path.casefold()]
