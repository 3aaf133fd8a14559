"""`PipelineExecution`: one run of a pipeline, its members, and what operators can do to them."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Self, cast

from batch_celery.api.execution import Execution
from batch_celery.engine.history import Actor, acting
from batch_celery.errors import InvalidAction, NotFound
from batch_celery.model import times
from batch_celery.model.status import Status
from batch_celery.model.text import suggest
from batch_celery.pipelines.coordinator import actions, reading
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.coordinator.read_only import ReadOnlyEvaluation
from batch_celery.pipelines.definition.compiler import contents_of
from batch_celery.pipelines.definition.dependencies import Named
from batch_celery.pipelines.definition.plan import plan_of
from batch_celery.pipelines.rules import downstream as downstream_rules
from batch_celery.pipelines.rules import inputs, views
from batch_celery.pipelines.rules.records import Activity, MemberRecord
from batch_celery.pipelines.rules.run_state import RunState
from batch_celery.pipelines.rules.views import MemberExecution

Which = str | Named
"""A member's path or, if only one member has it, its name. The empty path is the whole pipeline."""

_REASONS = 20


class PipelineExecution(Execution):
    """Members belong to the instance, so every execution of it shows them as they are now.

    An action returns the pipeline's latest execution. If the pipeline had failed because it needed an operator, the
    action starts a new one.
    """

    @classmethod
    def of(cls, execution: Execution) -> PipelineExecution | None:
        """The same execution, if it is a pipeline's. Reading one needs none of its code."""
        return cls(execution.batch, execution.id, execution.record) if plan_of(execution.graph) else None

    @property
    def members(self) -> list[MemberExecution]:
        """The pipeline itself and then its members, parents before children. Empty until a worker has opened it."""
        return views.every(self._read_run())

    def member(self, which: Which = "") -> MemberExecution:
        run = self._read_run()
        if not run.members.known:
            raise NotFound(f"Execution {self.id} has no members yet, since no worker has opened it.")
        return views.view(run, _find(run, which))

    @property
    def waiting_for(self) -> list[str]:
        """What holds up its running jobs, and what the first twenty of its waiting members wait for."""
        return self._explained(lambda: self._reasons(lambda member: True))

    @property
    def obstacles(self) -> list[str]:
        """The same without the members that only wait for other members."""
        return self._explained(
            lambda: self._reasons(lambda member: bool(set(member.activities) - {Activity.JOB_RUNNING}))
        )

    def suspend(
        self, which: Which = "", *, recursive: bool = True, by: str | None = None, reason: str | None = None
    ) -> Self:
        """Keep a member from starting or becoming final. A running job goes on."""
        return self._act(
            "suspend", which, Actor(by, reason), partial(inputs.suspend, recursive=recursive), relaunches=False
        )

    def resume(
        self, which: Which = "", *, at: datetime | None = None, by: str | None = None, reason: str | None = None
    ) -> Self:
        if not isinstance(at, datetime | None):
            raise InvalidAction(f"at= must be a datetime with a time zone, but is {at!r:.80}.")
        if at is not None and at.utcoffset() is None:
            raise InvalidAction(f"The time {at} has no time zone. Give it one.")
        later = "" if at is None else f"at {times.show(at, self.batch.settings.timezone)}"
        return self._act("resume", which, Actor(by, reason), partial(inputs.resume, at=at), later)

    def cancel(self, which: Which = "", *, by: str | None = None, reason: str | None = None) -> Self:
        """Give up a member and its descendants for good. A running job is left to end, and its result is dropped."""
        return self._act("cancel", which, Actor(by, reason), inputs.cancel)

    def rerun(
        self,
        which: Which = "",
        *,
        recursive: bool = False,
        downstream: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> Self:
        """Restart a job that is in a restartable state or in ERROR. For a pipeline, restart all such jobs in it.

        With `downstream`, run a member again from its start, even a completed one, and then all that depends on it. A
        pipeline that has completed goes on as a new instance.
        """
        if downstream and not str(getattr(which, "name", which)).strip():
            # An unset shell variable must not repeat everything.
            raise InvalidAction(f"Name the member to run again. For the whole pipeline, that is {self.job_name!r}.")
        if downstream:
            action = partial(downstream_rules.rerun, recursive=recursive)
            return self._act("rerun", which, Actor(by, reason), action, "and downstream", repeats=True)
        return self._act("rerun", which, Actor(by, reason), partial(inputs.rerun, recursive=recursive))

    def ignore(
        self,
        which: Which,
        dependency: str | Named,
        *,
        recursive: bool = True,
        by: str | None = None,
        reason: str | None = None,
    ) -> Self:
        """Free a member of one dependency, its own or inherited."""
        name = str(getattr(dependency, "name", dependency))
        action = partial(inputs.ignore, name=name, recursive=recursive)
        return self._act("ignore", which, Actor(by, reason), action, f"needing {name}")

    def set_state(self, which: Which, state: str, *, by: str | None = None, reason: str | None = None) -> Self:
        """Go on as if a job had ended in this exit state."""
        return self._act("set-state", which, Actor(by, reason), partial(inputs.set_state, state=state), f"to {state}")

    def _act(
        self,
        name: str,
        which: Which,
        actor: Actor,
        action: Callable[..., None],
        how: str = "",
        *,
        relaunches: bool = True,
        repeats: bool = False,
    ) -> Self:
        """`name` and `how` are the action's words in the history."""
        pipeline = cast(CompiledPipeline, self.batch.jobs.get(self.job_name))
        if contents_of(pipeline) is None:
            raise NotFound(f"That needs the code of pipeline {self.job_name!r}, which this process has not defined.")

        def apply(evaluation: ReadOnlyEvaluation) -> None:
            if repeats:
                evaluation.run.load_all()
            action(evaluation.rules, _find(evaluation.run, which))

        entry = (name, f"{getattr(which, 'name', which) or self.job_name} {how}")
        with acting(*actor):
            latest = actions.act(
                pipeline, self.record.instance_id, apply, entry, relaunches=relaunches, repeats=repeats
            )
        return type(self)(self.batch, latest).refresh()

    def _reasons(self, chosen: Callable[[MemberRecord], bool]) -> list[str]:
        if not self.status.is_running:
            return []
        if self.status is Status.STARTING and self.record.number > 1:
            return super().waiting_for  # The members are still as the execution before has left them.
        run = self._read_run()
        members = list(run.members.known.values())
        running = islice(
            (member.execution_id for member in members if Activity.JOB_RUNNING in member.activities), _REASONS
        )
        jobs = [reason for each in running if each for reason in self.batch.execution(each).waiting_for]
        told = islice(
            (sentence for member in filter(chosen, members) for sentence in views.sentences(run, member)), _REASONS
        )
        return list(dict.fromkeys([*super().waiting_for, *jobs, *told]))

    def _read_run(self) -> RunState:
        return reading.whole(self.batch.repository, self.record.instance_id, self.batch.jobs)


def _find(run: RunState, which: Which) -> MemberRecord:
    name = str(getattr(which, "name", which))
    found = [member] if (member := run.at(name)) is not None else run.called(name)
    if len(found) > 1:
        paths = ", ".join(repr(each.path) for each in found[:10])
        raise NotFound(f"{len(found)} members are named {name!r}. Give the path of one: {paths}.")
    if not found:
        known = [each.path for each in run.subtree(run.root)]
        raise NotFound(f"The pipeline has no member {name!r}.{suggest(name, known)} `show` lists the members.")
    return found[0]
