"""Every error that the library raises on purpose."""


class BatchError(Exception):
    """The base class. Its message names the thing, the value and the remedy."""


class DefinitionError(BatchError):
    """A job, flow or step is put together in a way that cannot work."""


class ConfigurationError(BatchError):
    """A `batch_*` setting is missing or wrong."""


class NotFound(BatchError, LookupError):
    """There is no such job or execution."""


class InvalidParameters(BatchError, ValueError):
    """The parameters of a launch do not fit the job."""

    def __init__(self, message: str, problems: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.problems = problems or {}
        """What is wrong with each parameter, where the job's model says so. "" stands for all of them together."""


class NotStorable(BatchError):
    """A value is not JSON, or is past a size limit."""


class RepositoryUnavailable(BatchError):
    """The database cannot be reached."""


class SchemaMismatch(BatchError):
    """The tables, or something stored in them, belong to another version of the library."""


class InvalidAction(BatchError):
    """The execution's status does not allow this action."""


class WaitTimeout(BatchError, TimeoutError):
    """The execution did not end in time. It carries on."""


class LaunchRefused(BatchError):
    """The instance cannot run now. Nothing was recorded."""

    def __init__(self, message: str, execution_id: int | None = None) -> None:
        super().__init__(message)
        self.execution_id = execution_id


class AlreadyRunning(LaunchRefused):
    """The instance has a live execution."""


class AlreadyComplete(LaunchRefused):
    """The instance was completed or abandoned."""


class NotRestartable(LaunchRefused):
    """The job is defined with `restartable=False`."""


class DefinitionChanged(LaunchRefused):
    """The job no longer has a step that the instance's history needs."""


class StepError(BatchError):
    """The step cannot go on. Never skipped or retried, whatever the step's policies name."""


class SkipLimitExceeded(StepError):
    """One more item failed than `Skip` allows."""


class TransactionEnded(StepError):
    """User code committed or rolled back the transaction that belongs to the step."""


class StateConflict(StepError):
    """Parallel branches wrote different values to one key of `job_state`."""


class InputError(StepError):
    """The input as a whole cannot be read: it is missing, has changed, or is ambiguous."""


class StorageUnavailable(StepError):
    """The server behind a file's URL cannot be reached, or keeps failing. The file itself may be fine."""


class Superseded(StepError):
    """The unit has another owner now, so this one commits nothing."""


class StepFailed(BatchError):
    """What a failed step's task raises if the step has no exception of its own that Celery would report."""
