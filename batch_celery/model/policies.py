"""Which errors a chunk step skips or retries."""

from dataclasses import dataclass

from batch_celery.errors import DefinitionError
from batch_celery.model.limits import check_name
from batch_celery.model.settings import Duration, seconds

_MAX_BACKOFF = 60.0


@dataclass(frozen=True, init=False)
class Skip:
    """Leave out items that raise one of `errors`, and record them.

    `limit` is per execution of a step or partition, and `total_limit` is over all of them. Give at least one.
    `exit_code` is the step's exit code if anything was skipped.
    """

    errors: tuple[type[Exception], ...]
    limit: int | None
    total_limit: int | None
    exit_code: str | None

    def __init__(
        self,
        *errors: type[Exception],
        limit: int | None = None,
        total_limit: int | None = None,
        exit_code: str | None = None,
    ) -> None:
        _check_errors("Skip", errors)
        if limit is None and total_limit is None:
            raise DefinitionError(
                "Skip needs limit= or total_limit=, so that wholly bad input fails instead of loading nothing."
            )
        check_count(limit, "Skip's limit", least=0)
        check_count(total_limit, "Skip's total_limit", least=0)
        if exit_code is not None:
            check_name(exit_code, "Skip's exit_code")
        self.__dict__.update(errors=errors, limit=limit, total_limit=total_limit, exit_code=exit_code)


@dataclass(frozen=True, init=False)
class Retry:
    """Repeat a read, a processor call or a write that raises one of `errors`, up to `limit` more times.

    The first wait is `backoff`, and each further one is twice as long, up to a minute.
    """

    errors: tuple[type[Exception], ...]
    limit: int
    backoff: float

    def __init__(self, *errors: type[Exception], limit: int = 3, backoff: Duration = 0) -> None:
        _check_errors("Retry", errors)
        check_count(limit, "Retry's limit", least=0)
        self.__dict__.update(errors=errors, limit=limit, backoff=seconds(backoff, "Retry's backoff", zero=True))

    def delay(self, retry: int) -> float:
        """The wait before the `retry`th repeat, from 1."""
        return min(self.backoff * 2.0 ** min(retry - 1, 30), max(self.backoff, _MAX_BACKOFF))


def check_count(value: object, what: str, *, least: int = 1) -> None:
    if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < least):
        raise DefinitionError(f"{what} must be a whole number from {least}, but is {value!r}.")


def _check_errors(policy: str, errors: tuple[object, ...]) -> None:
    if not errors or not all(isinstance(error, type) and issubclass(error, Exception) for error in errors):
        raise DefinitionError(
            f"{policy} takes exception classes, as in {policy}(ValueError, limit=10), but got {errors!r}."
        )
