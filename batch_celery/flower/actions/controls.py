"""Stopping, restarting and abandoning an execution."""

from batch_celery.api.execution import Execution
from batch_celery.engine.launching import latest_execution
from batch_celery.errors import InvalidAction
from batch_celery.flower.actions.action import Action
from batch_celery.flower.actions.forms import Form, Values
from batch_celery.model.status import Status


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
        )

    def perform(self, values: Values, *path: str) -> str:
        return self.link("executions", self.batch.execution(int(path[0])).stop().id)


class Restart(Action):
    def form(self, *path: str) -> Form:
        execution = unfinished(self.batch.execution(int(path[0])), "restart")
        return Form(
            f"Restart {execution.job_name} #{execution.id}",
            "Restart",
            self.link("executions", execution.id),
            ["A new execution goes on from the last commit. Completed steps do not run again."],
            history=execution.history,
        )

    def perform(self, values: Values, *path: str) -> str:
        return self.link("executions", self.batch.execution(int(path[0])).restart().id)


class Abandon(Action):
    def form(self, *path: str) -> Form:
        execution = unfinished(self.batch.execution(int(path[0])), "abandon")
        return Form(
            f"Abandon {execution.job_name} #{execution.id}",
            "Abandon",
            self.link("executions", execution.id),
            ["What it has written stays."],
            warning="It can never be restarted, and the job cannot be launched with these parameters again.",
            history=execution.history,
        )

    def perform(self, values: Values, *path: str) -> str:
        return self.link("executions", self.batch.execution(int(path[0])).abandon().id)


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
