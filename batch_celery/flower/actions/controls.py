"""Stopping, restarting and abandoning an execution."""

from collections.abc import Mapping
from dataclasses import replace

from batch_celery.api.execution import Execution
from batch_celery.engine.launching import latest_execution
from batch_celery.errors import InvalidAction
from batch_celery.flower import theme, versions
from batch_celery.flower.actions.action import Action
from batch_celery.flower.actions.forms import Field, Form, Values
from batch_celery.flower.actions.parameters import ParameterFields
from batch_celery.model.status import Status
from batch_celery.model.text import without_secrets
from batch_celery.pipelines.store import job_rows

_ACCEPT = Field(
    "_accept_changed_files",
    "Accept changed files",
    "checkbox",
    help="Go on although a file has changed since a completed step read it. Its new content is not read.",
)


class Stop(Action):
    def form(self, *path: str) -> Form:
        execution = latest(self.batch.execution(int(path[0])))
        if (status := execution.record.status) not in (Status.STARTING, Status.STARTED):
            raise InvalidAction(f"Execution {execution.id} is already {status}, so there is nothing to stop.")
        return Form(
            f"Stop {execution.job_name} #{execution.id}",
            "Stop",
            self.link("executions", execution.id),
            ["Open chunks commit, and nothing further starts. A restart goes on from there."],
            facts(execution.record.identifying),
        )

    def perform(self, values: Values, *path: str) -> str:
        return self.link("executions", self.batch.execution(int(path[0])).stop().id)


class Restart(Action):
    def form(self, *path: str) -> Form:
        self.execution = execution = unfinished(self.batch.execution(int(path[0])), "restart")
        record = execution.record
        self.version = versions.find(self.batch, record.job_name, execution.graph)
        if not self.version.graph["restartable"]:
            raise InvalidAction(f"Job {record.job_name!r} is not restartable. Launch a new instance from the Jobs tab.")
        self.parameters = ParameterFields(self.version, record.params)
        fields, explanation = self.parameters.fields, ["A new execution goes on from the last commit."]
        if record.error:
            explanation.append(f"This one failed with {theme.shown(record.error, 1000)}")
            # Every error that the option gets past advises it.
            if "--accept-changed-files" in record.error.message:
                fields.append(_ACCEPT)
        changeable = {field.name for field in fields}
        return Form(
            f"Restart {record.job_name} #{execution.id}",
            "Restart",
            self.link("executions", execution.id),
            explanation,
            facts({name: value for name, value in record.params.items() if name not in changeable}),
            fields=fields,
            history=execution.history,
            state=repr(fields),
        )

    def perform(self, values: Values, *path: str) -> str:
        changed = self.parameters.read(
            values, lambda changes: self.execution.changed_params(self.version.params, changes) if changes else None
        )
        request = self.execution.restart_request(changed, bool(values.get(_ACCEPT.name)))
        if changed is not None and not self.version.has_validators:
            request = replace(request, params_checked=False)
        return self.link("executions", self.batch.launcher.launch(request))


class Abandon(Action):
    def form(self, *path: str) -> Form:
        execution = unfinished(self.batch.execution(int(path[0])), "abandon")
        warnings = ["It can never be restarted, and the job cannot be launched with these parameters again."]
        with self.batch.repository.read() as connection:
            warnings += [
                f"This also cancels the member {member} of pipeline {pipeline}. Members that depend on it are then "
                "blocked, until you ignore that dependency or cancel them."
                for pipeline, member in job_rows.open_members(connection, execution.record.instance_id)
            ]
        return Form(
            f"Abandon {execution.job_name} #{execution.id}",
            "Abandon",
            self.link("executions", execution.id),
            ["What it has written stays."],
            facts(execution.record.identifying),
            warning=" ".join(warnings),
            history=execution.history,
        )

    def perform(self, values: Values, *path: str) -> str:
        return self.link("executions", self.batch.execution(int(path[0])).abandon().id)


def facts(params: Mapping[str, object]) -> list[tuple[str, str]]:
    return [(name, str(value)) for name, value in without_secrets(params).items() if value is not None]


def latest(execution: Execution) -> Execution:
    """Refuse an execution that has been restarted."""
    record = execution.record
    with execution.batch.repository.read() as connection:
        last = latest_execution(connection, record.instance_id)
    if last is not None and last.id != record.id:
        raise InvalidAction(f"#{record.id} was restarted as execution {last.id}, which is {last.status}.")
    return execution


def unfinished(execution: Execution, verb: str) -> Execution:
    """Refuse an execution that is not the failed or stopped end of its instance."""
    status = latest(execution).record.status
    if status not in (Status.FAILED, Status.STOPPED):
        raise InvalidAction(f"Execution {execution.id} is {status}, so there is nothing to {verb}.")
    return execution
