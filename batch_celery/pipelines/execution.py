"""`PipelineExecution`: one run of a pipeline, its members, and what operators can do to them."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, Self, cast

from batch_celery.api.execution import Execution
from batch_celery.errors import InvalidAction, NotFound
from batch_celery.model.status import Status
from batch_celery.model.text import suggest
from batch_celery.pipelines import driving, inputs, views
from batch_celery.pipelines.compiler import contents_of
from batch_celery.pipelines.dependencies import Named
from batch_celery.pipelines.draft import Draft
from batch_celery.pipelines.ledger import Ledger, MemberState, Node
from batch_celery.pipelines.plan import plan_of
from batch_celery.pipelines.rules import RUNNING
from batch_celery.pipelines.storage import whole_run
from batch_celery.pipelines.store import member_rows, watching
from batch_celery.pipelines.verdicts import Judge
from batch_celery.pipelines.views import MemberExecution
from batch_celery.pipelines.world import World
from batch_celery.queries import warnings

Which = str | Named
"""A member's path or, if only one member has it, its name. The empty path is the whole pipeline."""

_REASONS = 20


class PipelineExecution(Execution):
    """Members belong to the instance, so every execution of it shows them as they are now.

    An action returns the pipeline's latest execution. If the pipeline had failed for want of it, that is a new one.
    """

    @classmethod
    def of(cls, execution: Execution) -> PipelineExecution | None:
        """The same execution, if it is a pipeline's. Reading one needs none of its code."""
        return cls(execution.batch, execution.id, execution.record) if plan_of(execution.graph) else None

    @property
    def members(self) -> list[MemberExecution]:
        """The pipeline itself and then its members, parents before children. Empty until a worker has opened it."""
        judge = self._judge()
        nodes = sorted(judge.ledger.nodes.known.values(), key=lambda node: [*node.line, node.id])
        return [views.view(judge, node) for node in nodes]

    def member(self, which: Which = "") -> MemberExecution:
        judge = self._judge()
        if not judge.ledger.nodes.known:
            raise NotFound(f"Execution {self.id} has no members yet, since no worker has opened it.")
        return views.view(judge, _find(judge.ledger, which))

    @property
    def waiting_for(self) -> list[str]:
        """What keeps its jobs from getting on, and what the first twenty of its waiting members wait for."""
        return self._explained(lambda: self._reasons(lambda node: True))

    @property
    def obstacles(self) -> list[str]:
        """The same without the members that only wait for other members."""
        return self._explained(lambda: self._reasons(lambda node: bool(set(node.activities) - {RUNNING})))

    def suspend(self, which: Which = "", *, recursive: bool = True) -> Self:
        """Keep a member from starting or becoming final. A running job goes on."""
        return self._act(which, partial(inputs.suspend, recursive=recursive), revives=False)

    def resume(self, which: Which = "", *, at: datetime | None = None) -> Self:
        if not isinstance(at, datetime | None):
            raise InvalidAction(f"at= must be a datetime with a time zone, but is {at!r:.80}.")
        if at is not None and at.utcoffset() is None:
            raise InvalidAction(f"The time {at} has no time zone. Give it one.")
        return self._act(which, partial(inputs.resume, at=at))

    def cancel(self, which: Which = "") -> Self:
        """Give up a member and its descendants for good. A running job is left to end, and its result is dropped."""
        return self._act(which, inputs.cancel)

    def rerun(self, which: Which = "", *, recursive: bool = False) -> Self:
        """Restart a job that is in a restartable state or in ERROR. For a pipeline, restart all such jobs in it."""
        return self._act(which, partial(inputs.rerun, recursive=recursive))

    def ignore(self, which: Which, dependency: str | Named, *, recursive: bool = True) -> Self:
        """Free a member of one dependency, its own or inherited."""
        name = str(getattr(dependency, "name", dependency))
        return self._act(which, partial(inputs.ignore, name=name, recursive=recursive))

    def set_state(self, which: Which, state: str) -> Self:
        """Go on as if a job had ended in this exit state."""
        return self._act(which, partial(inputs.set_state, state=state))

    def _act(self, which: Which, action: Callable[..., None], *, revives: bool = True) -> Self:
        pipeline: Any = self.batch.jobs.get(self.job_name)
        if contents_of(pipeline) is None:
            raise NotFound(f"That needs the code of pipeline {self.job_name!r}, which this process has not defined.")

        def apply(draft: Draft) -> None:
            action(draft.rules, _find(draft.ledger, which))

        return type(self)(self.batch, driving.act(pipeline, self.record.instance_id, apply, revives=revives)).refresh()

    def _reasons(self, chosen: Callable[[Node], bool]) -> list[str]:
        if not self.status.is_running:
            return []
        judge = self._judge()
        nodes = list(judge.ledger.nodes.known.values())
        running = islice((node.execution_id for node in nodes if RUNNING in node.activities), _REASONS)
        jobs = [reason for each in running if each for reason in self.batch.execution(each).waiting_for]
        told = islice(
            (sentence for node in filter(chosen, nodes) for sentence in views.sentences(judge, node)), _REASONS
        )
        return list(dict.fromkeys([*super().waiting_for, *jobs, *told]))

    def _judge(self) -> Judge:
        repository = self.batch.repository
        with repository.read() as connection:
            unread = member_rows.inbox(connection, self.record.instance_id, None).values()
            plan, ledger = whole_run(repository, connection, self.record.instance_id)
            for notice in (each for each in unread if each.kind == watching.STATUS):
                completed, warned = notice.details["status"] == Status.COMPLETED, set[str]()
                if completed:
                    warned = warnings.of_execution(repository, connection, notice.details["execution_id"])
                _show_news(ledger.nodes.find("instance_id", notice.instance_id), warned, **notice.details)
        # Describing a dependency asks nothing of the world.
        return Judge(plan, ledger, cast(World, None))


def _show_news(nodes: list[Node], warned: set[str], execution_id: int, status: str, exit_code: str, lost: bool) -> None:
    """A job is shown as ended, or as restarted by hand, even if no worker is there to tell its pipeline."""
    for node in (
        each for each in nodes if each.kind == "job" and not each.state.is_closed and each.own_final_at is None
    ):
        if execution_id > (node.execution_id or 0):
            node.state, node.execution_id, node.runs = MemberState.RUNNING, execution_id, node.runs + 1
            node.exit_state = node.own_state = node.error = None
        if node.state is MemberState.RUNNING and node.execution_id == execution_id and not Status(status).is_running:
            node.state = MemberState.FINISHED
            node.exit_state = node.own_state = node.state_after(status, exit_code, warned)


def _find(ledger: Ledger, which: Which) -> Node:
    name = str(getattr(which, "name", which))
    found = [node] if (node := ledger.at(name)) is not None else ledger.called(name)
    if len(found) > 1:
        paths = ", ".join(repr(each.path) for each in found[:10])
        raise NotFound(f"{len(found)} members are named {name!r}. Give the path of one: {paths}.")
    if not found:
        known = [each.path for each in ledger.subtree(ledger.root)]
        raise NotFound(f"The pipeline has no member {name!r}.{suggest(name, known)} `show` lists the members.")
    return found[0]
