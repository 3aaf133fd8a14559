"""What running a step leaves behind."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

from batch_celery.model import limits
from batch_celery.model.status import Status
from batch_celery.model.text import redact, storable

_MAX_CAUSES = 20


@dataclass(slots=True)
class Counts:
    """In a completed step, read = written + filtered + process_skips + write_skips. A skipped read is not `read`."""

    read: int = 0
    written: int = 0
    filtered: int = 0
    read_skips: int = 0
    process_skips: int = 0
    write_skips: int = 0
    retries: int = 0
    commits: int = 0

    @property
    def skipped(self) -> int:
        return self.read_skips + self.process_skips + self.write_skips

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(getattr(self, name) + getattr(other, name) for name in COUNT_NAMES))


COUNT_NAMES = tuple(field.name for field in fields(Counts))


@dataclass(frozen=True)
class Failure:
    """Why something failed, in a form that any database stores and that holds no password."""

    type: str
    """The exception's class, or one of NoTransition, StartLimitExceeded, OwnerLost and TimeLimitExceeded."""
    message: str
    root_cause: str | None = None
    """The first exception of the chain, if that is another one."""
    traceback: str | None = None
    step: str | None = None
    partition: str | None = None
    lost: bool = False
    """The work was cut off, and did not fail by itself. The flow then follows no transition except a `fail`."""

    @classmethod
    def of(cls, error: BaseException, step: str | None = None, partition: str | None = None) -> Failure:
        chain = list(causes(error))
        shown = chain if len(chain) <= _MAX_CAUSES else chain[: _MAX_CAUSES - 1] + chain[-1:]
        # Each link is cut by itself, so that a huge message cannot push the root cause out.
        share = limits.TRACEBACK_CHARACTERS // len(shown)
        links = [
            storable(redact("".join(traceback.format_exception(link, chain=False))), share) for link in reversed(shown)
        ]
        root = describe(chain[-1]) if len(chain) > 1 else None
        text = "\nThat led to:\n\n".join(links)
        return cls(type(error).__name__, message_of(error), root, text, step, partition)

    def __str__(self) -> str:
        text = f"{self.type}: {self.message}" if self.message else self.type
        return f"{text}\nRoot cause: {self.root_cause}" if self.root_cause and self.root_cause not in text else text


@dataclass(frozen=True)
class Outcome:
    """How a step or job ended."""

    status: Status
    exit_code: str
    error: Failure | None = None

    @classmethod
    def failed(cls, error: Failure) -> Outcome:
        return cls(Status.FAILED, Status.FAILED.value, error)


COMPLETED = Outcome(Status.COMPLETED, Status.COMPLETED.value)
STOPPED = Outcome(Status.STOPPED, Status.STOPPED.value)


@dataclass(frozen=True)
class SkippedItem:
    """An item that a chunk step left out, and why."""

    step: str
    partition: str | None
    phase: str
    """read, process or write."""
    position: int
    """Its place in the input of the step or partition, from 1."""
    error_type: str
    error: str
    item: str | None = None
    """The repr of the item; None if it could not be read."""
    source: str | None = None
    line: int | None = None
    record: str | None = None
    header: str | None = None


class SkipExport(NamedTuple):
    """What an export of skips holds. Paths in `source` and `error` are cut to the names of their files."""

    records: list[SkippedItem]
    left_out: list[SkippedItem]
    """Items that came from no file, and records that are too long."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and then what led to it, as a traceback would show them."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)


def message_of(error: BaseException) -> str:
    try:
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        text = "(its __str__ failed)"
    return storable(redact(text), limits.ERROR_CHARACTERS)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}"
