"""What an operator can do to a member of a pipeline. The member's path is in the query, and is empty for the whole."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from batch_celery.errors import InvalidAction, NotFound
from batch_celery.flower import pipelines, theme
from batch_celery.flower.actions.action import Action
from batch_celery.flower.actions.forms import Field, Form, Invalid, Values
from batch_celery.model.status import Status
from batch_celery.pipelines import PipelineExecution
from batch_celery.pipelines.coordinator import reading
from batch_celery.pipelines.rules import downstream, inputs, standing, views
from batch_celery.pipelines.rules.records import MemberRecord, MemberState

_NAMED = 12


class MemberAction(Action):
    """A subclass adds to the form in `describe`, and acts in `act`."""

    tab = "Pipelines"
    name = label = ""

    def describe(self, form: Form) -> Form:
        raise NotImplementedError

    def act(self, execution: PipelineExecution, values: Values) -> PipelineExecution:
        raise NotImplementedError

    def form(self, *path: str) -> Form:
        if (execution := PipelineExecution.of(self.batch.execution(int(path[0])))) is None:
            raise NotFound(f"Execution {path[0]} is not that of a pipeline.")
        self.execution, self.path = execution, self.get_query_argument("member", "", strip=False)
        history = execution.history
        self.run = run = reading.whole(self.batch.repository, execution.record.instance_id, self.batch.jobs)
        if (member := run.at(self.path)) is None:
            raise NotFound(f"Execution {execution.id} has no member {self.path[:200]!r}.")
        self.member, view = member, views.view(run, member)
        if refusal := pipelines.why_no_actions(self.batch, execution.record, run):
            raise InvalidAction(refusal)
        if self.name not in standing.actions(run, member):
            raise InvalidAction(
                f"{self.label!r} does not apply to {member.label!r} as things stand. It is {view.status}"
                f"{', and suspended' * view.suspended}. See execution {execution.id}."
            )
        facts = [("Pipeline", f"{execution.job_name} #{execution.id}")]
        facts += [("Parameters", theme.pairs(execution.record.params))] if execution.record.params else []
        facts += [("Status", view.status)]
        facts += [("Waits for", text) for text in view.waiting_for[:3]]
        facts += [("Failed with", view.failure)] if view.failure else []
        title = f"{self.label}: {member.path or 'the whole pipeline'}"
        back, state = self.link("executions", execution.id), repr((member.state, member.execution_id))
        form = self.describe(Form(title, self.label, back, facts=facts, history=history, state=state))
        if execution.record.status is Status.STOPPED or execution.record.runner is not None:
            later = "If the pipeline was stopped, or ended outside the workers, restart it afterwards."
            return replace(form, explanation=[*form.explanation, later])
        return form

    def perform(self, values: Values, *path: str) -> str:
        return self.link("executions", self.act(self.execution, values).id)

    def _alone(self) -> list[Field]:
        is_parent = self.member.children.open > 0
        return [Field("alone", "Leave its descendants as they are", "checkbox")] if is_parent else []


class Suspend(MemberAction):
    name, label = "suspend", "Suspend"

    def describe(self, form: Form) -> Form:
        text = "It neither starts nor becomes final until it is resumed. A running job goes on."
        return replace(form, explanation=[text], fields=self._alone())

    def act(self, execution: PipelineExecution, values: Values) -> PipelineExecution:
        return execution.suspend(self.path, recursive=not values.get("alone"))


class Resume(MemberAction):
    name, label = "resume", "Resume"

    def describe(self, form: Form) -> Form:
        at = Field("at", "Not before", "datetime-local", help=f"In {self.run.zone}. Leave it empty to resume now.")
        return replace(form, explanation=["It goes on as its dependencies allow."], fields=[at])

    def act(self, execution: PipelineExecution, values: Values) -> PipelineExecution:
        try:
            at = datetime.fromisoformat(values["at"]) if values["at"] else None
        except ValueError:
            raise Invalid({"at": "Write a time like 2026-03-02T06:30."}) from None
        return execution.resume(self.path, at=at and at.replace(tzinfo=at.tzinfo or self.run.zone))


class Cancel(MemberAction):
    name, label = "cancel", "Cancel"

    def describe(self, form: Form) -> Form:
        run, inside = self.run, dict.fromkeys(self.run.subtree(self.member))
        required = (each for member in inside for each in run.dependencies.find("required_id", member.id))
        dependents = dict.fromkeys(run.members[each.member_id] for each in required)
        blocked = [each for each in dependents if each not in inside and not each.waits.passed]
        explanation = ["A running job is left to end, and its result is dropped."]
        if blocked:
            explanation.append(f"These depend on it, and may be blocked until you ignore that: {_names(blocked)}.")
        warning = f"This gives up {_names(list(inside))} for good."
        return replace(form, button="Cancel it for good", explanation=explanation, warning=warning)

    def act(self, execution: PipelineExecution, values: Values) -> PipelineExecution:
        return execution.cancel(self.path)


class Rerun(MemberAction):
    name, label = "rerun", "Rerun"

    def describe(self, form: Form) -> Form:
        failed = [each for each in self.run.subtree(self.member) if inputs.is_rerunnable(each) and not each.cancelling]
        text = f"This restarts {_names(failed)}. A job goes on from its last commit."
        return replace(form, explanation=[text], state=repr([(each.id, each.execution_id) for each in failed]))

    def act(self, execution: PipelineExecution, values: Values) -> PipelineExecution:
        return execution.rerun(self.path, recursive=True)


class RerunDownstream(MemberAction):
    name, label = "rerun-downstream", "Rerun with dependents"

    def describe(self, form: Form) -> Form:
        again = downstream.repeated(self.run, self.member, recursive=False)
        repeated = [each for each in again if each.kind == "job" and each.execution_id]
        has_children = self.member.kind == "job" and self.run.plan[self.member.key]["children"]
        children = Field("recursive", "Also its children, and what depends on them", "checkbox")
        return replace(
            form,
            explanation=[
                f"These run again from their start, as new instances: {_names(repeated or [self.member])}.",
                *(["The other members keep their results."] if self.path else []),
            ],
            warning="Nothing that the earlier runs wrote is undone. The jobs must replace their earlier results.",
            fields=[children] if has_children else [],
            state=repr([(each.id, each.execution_id) for each in repeated]),
        )

    def act(self, execution: PipelineExecution, values: Values) -> PipelineExecution:
        return execution.rerun(
            self.path or execution.job_name, recursive=bool(values.get("recursive")), downstream=True
        )


class Ignore(MemberAction):
    name, label = "ignore", "Ignore a dependency"

    def describe(self, form: Form) -> Form:
        names = standing.ignorable(self.run, self.member)
        only = names[0] if len(names) == 1 else ""
        fields = [Field("dependency", "Dependency", "select", only, required=True, choices=names), *self._alone()]
        return replace(form, fields=fields, warning="It starts without that one, as soon as its others are met.")

    def act(self, execution: PipelineExecution, values: Values) -> PipelineExecution:
        return execution.ignore(self.path, values["dependency"], recursive=not values.get("alone"))


class SetState(MemberAction):
    name, label = "set-state", "Set the state"

    def describe(self, form: Form) -> Form:
        member = self.member
        states = list(member.profile.states)
        field = Field("state", "Exit state", "select", required=True, choices=states)
        if member.ranking.profile_spec is None:  # Any exit code can be a state.
            field = Field("state", "Exit state", required=True, help=f"{', '.join(states)}, or one of the job's own.")
        is_held = member.state is not MemberState.ERROR and self.run.is_suspended(member)
        return replace(
            form,
            explanation=["It is suspended, so resume it afterwards."] if is_held else [],
            fields=[field],
            warning="The pipeline goes on as if the job had ended so. The job itself does not run.",
        )

    def act(self, execution: PipelineExecution, values: Values) -> PipelineExecution:
        try:
            return execution.set_state(self.path, values["state"].strip())
        except InvalidAction as refusal:
            raise Invalid({"state": str(refusal)}) from None


ACTIONS = {each.name: each for each in (Suspend, Resume, Cancel, Rerun, RerunDownstream, Ignore, SetState)}


def _names(members: Sequence[MemberRecord]) -> str:
    more = f" and {len(members) - _NAMED:,} more" if members[_NAMED:] else ""
    return ", ".join(each.label for each in members[:_NAMED]) + more
