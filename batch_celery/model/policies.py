"""Which errors a chunk step skips or retries."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from batch_celery.errors import DefinitionError, StepError
from batch_celery.model import retry_after
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Param, resolve
from batch_celery.model.limits import check_name
from batch_celery.model.settings import Duration, seconds

LONG_PAUSE = 10.0
"""For a pause of more seconds than this, a step gives up its slot."""

_MAX_BACKOFF = 60.0
_JITTER = 0.25
_MAX_JITTER = 15.0
# An app may seed the module's own generator, and all of its workers would then pause alike.
_random = random.SystemRandom()


@dataclass(frozen=True, init=False)
class Skip:
    """Leave out items that raise one of `errors`, and record them.

    `limit` is per execution of a step or partition, and `total_limit` is over all of them. Give at least one.
    Either may be a `Param` or `fn(ctx)`. With 0, the step finds the first bad item, names it and fails.
    `exit_code` is the step's exit code if anything was skipped.
    """

    errors: tuple[type[Exception], ...]
    limit: "Late[int] | None"
    total_limit: "Late[int] | None"
    exit_code: str | None

    def __init__(
        self,
        *errors: type[Exception],
        limit: "Late[int] | None" = None,
        total_limit: "Late[int] | None" = None,
        exit_code: str | None = None,
    ) -> None:
        _check_errors("Skip", errors)
        if limit is None and total_limit is None:
            raise DefinitionError(
                "Skip needs limit= or total_limit=, so that wholly bad input fails instead of loading nothing."
            )
        for option, value in (("limit", limit), ("total_limit", total_limit)):
            if not (isinstance(value, Param) or callable(value)):
                check_count(value, f"Skip's {option}", least=0)
        if exit_code is not None:
            check_name(exit_code, "Skip's exit_code")
        self.__dict__.update(errors=errors, limit=limit, total_limit=total_limit, exit_code=exit_code)


@dataclass(frozen=True)
class SkipLimit:
    """One of the limits of a `Skip`, for a running step."""

    count: int
    remedy: str

    @staticmethod
    def of(given: "Late[int] | None", ctx: StepContext) -> "SkipLimit | None":
        if given is None:
            return None
        value: object = resolve(given, ctx)
        source = f"the parameter {given.name}" if isinstance(given, Param) else "the limit"
        # A job with no model for its parameters gets them from the command line as text.
        if not str(value).isdecimal():
            raise StepError(
                f"The Skip of step {ctx.step_name!r} needs a whole number from 0, but {source} is {value!r}."
            )
        return SkipLimit(int(str(value)), f"Mend the cause or raise {source}, then restart.")


class Pause(NamedTuple):
    seconds: float
    is_asked_for: bool
    """The service has named it."""


@dataclass(frozen=True, init=False)
class Retry:
    """Repeat a read, a call or a write that raises one of `errors`, up to `limit` more times.

    The first pause is `backoff`, and each further one is twice as long, up to a minute. A service may ask for a longer
    one: `after(error)` gives its Retry-After. By default that is looked for in the error's response.
    """

    errors: tuple[type[Exception], ...]
    limit: int
    backoff: float
    after: Callable[[Any], object]

    def __init__(
        self,
        *errors: type[Exception],
        limit: int = 3,
        backoff: Duration = 0,
        after: Callable[[Any], object] = retry_after.header_of,
    ) -> None:
        _check_errors("Retry", errors)
        check_count(limit, "Retry's limit", least=0)
        if not callable(after):
            raise DefinitionError(
                f"Retry's after= must be a function of the error, such as lambda error: error.retry_after, but is "
                f"{after!r}. For a fixed pause, use backoff=."
            )
        pause = seconds(backoff, "Retry's backoff", zero=True)
        self.__dict__.update(errors=errors, limit=limit, backoff=pause, after=after)

    def delay(self, retry: int) -> float:
        """The least pause before the `retry`th repeat, from 1."""
        return min(self.backoff * 2.0 ** min(retry - 1, 30), max(self.backoff, _MAX_BACKOFF))

    def pause(self, error: Exception, retry: int) -> Pause:
        """It is longer than the least by a random part, so that calls which failed together do not return together."""
        own, asked = self.delay(retry), retry_after.seconds_until(self.after(error))
        least = max(own, asked)
        return Pause(least + _random.uniform(0, min(least * _JITTER, _MAX_JITTER)), asked > 0 and asked >= own)


def check_count(value: object, what: str, *, least: int = 1) -> None:
    if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < least):
        raise DefinitionError(f"{what} must be a whole number from {least}, but is {value!r}.")


def _check_errors(policy: str, errors: tuple[object, ...]) -> None:
    if not errors or not all(isinstance(error, type) and issubclass(error, Exception) for error in errors):
        raise DefinitionError(
            f"{policy} takes exception classes, as in {policy}(ValueError, limit=10), but got {errors!r}."
        )
