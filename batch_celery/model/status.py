"""Statuses, exit codes and how several of them become one."""

from collections.abc import Iterable
from enum import StrEnum


class Status(StrEnum):
    """Where a job or step execution stands, mildest first."""

    COMPLETED = "COMPLETED"
    STARTING = "STARTING"
    STARTED = "STARTED"
    STOPPING = "STOPPING"
    STOPPED = "STOPPED"
    FAILED = "FAILED"
    ABANDONED = "ABANDONED"

    @property
    def is_running(self) -> bool:
        return self in RUNNING_STATUSES


RUNNING_STATUSES = (Status.STARTING, Status.STARTED, Status.STOPPING)
EXECUTING = "EXECUTING"
NOOP = "NOOP"

_SEVERITY = {status: rank for rank, status in enumerate(Status)}
_CODE_PREFIXES = (EXECUTING, "COMPLETED", NOOP, "STOPPED", "FAILED", "UNKNOWN")


def worst(statuses: Iterable[str]) -> Status:
    return max(map(Status, statuses), key=_SEVERITY.__getitem__, default=Status.COMPLETED)


def combine(*exit_codes: str) -> str:
    """Pick the exit code of the highest rank and, within a rank, the last in string order."""
    return str(max(exit_codes, key=lambda code: (_rank(code), code)))


def _rank(code: str) -> int:
    return next((rank for rank, prefix in enumerate(_CODE_PREFIXES) if code.startswith(prefix)), len(_CODE_PREFIXES))
