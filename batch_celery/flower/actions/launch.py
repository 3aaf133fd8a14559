"""Launching a job."""

from batch_celery.engine.launching import Launch
from batch_celery.errors import AlreadyComplete, InvalidParameters, NotRestartable
from batch_celery.flower import versions
from batch_celery.flower.actions.action import Action
from batch_celery.flower.actions.forms import Field, Form, Invalid, Values
from batch_celery.flower.actions.parameters import ParameterFields

_NEW = Field(
    "_new",
    "Launch a new instance",
    "checkbox",
    help="This does all of the work again, even if the job has already run with these parameters.",
)


class LaunchJob(Action):
    tab = "Jobs"

    def form(self, *path: str) -> Form:
        self.name = self.get_query_argument("job", "", strip=False)
        self.version = version = versions.find(self.batch, self.name)
        self.parameters = ParameterFields(version)
        explanation = ["If a run with these parameters has failed or was stopped, this restarts it."]
        if not version.has_validators:
            explanation.append(
                "Flower lacks the workers' code for these parameters. It checks their types, and a worker checks the "
                "rest when the job starts."
            )
        if not any(node.is_worker and self.name in node.jobs for node in self.batch.nodes()):
            explanation.append("No running worker has this job, so it will wait for one.")
        fields = [*self.parameters.fields, _NEW]
        return Form(f"Launch {self.name}", "Launch", self.link("jobs"), explanation, fields=fields, state=repr(fields))

    def perform(self, values: Values, *path: str) -> str:
        graph, model, has_validators = self.version
        params = self.parameters.read(values, model.check)
        request = Launch(self.name, graph, params, new=bool(values[_NEW.name]), params_checked=has_validators)
        try:
            return self.link("executions", self.batch.launcher.launch(request))
        except (AlreadyComplete, NotRestartable, InvalidParameters) as refusal:  # The remedy is on the form.
            raise Invalid({"": str(refusal).replace("--new (new=True in Python)", "the box below")}) from None
