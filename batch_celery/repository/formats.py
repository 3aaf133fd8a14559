"""How failures, outcomes and statuses are stored. docs/tables.md shows these keys to operators."""

from collections.abc import Mapping
from typing import Any

from batch_celery.model.results import Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.model.stored import Format, Key, RecordFormat

_FAILURE = RecordFormat(
    "failure",
    keys={
        "type": Key("type"),
        "message": Key("message"),
        "root_cause": Key("root_cause"),
        "traceback": Key("traceback"),
        "step": Key("step"),
        "partition": Key("partition"),
        "lost": Key("lost"),
    },
)
_OUTCOME = RecordFormat("outcome", keys={"status": Key("status"), "exit_code": Key("exit_code"), "error": Key("error")})
_STATUS = Format("status")
_STATUSES = {status.value: status for status in Status}


def load_status(stored: object) -> Status:
    """Raises SchemaMismatch for a status that this release does not know."""
    return _STATUS.choose(stored, _STATUSES)


def dump_failure(failure: Failure) -> dict[str, Any]:
    return _FAILURE.dump(failure)


def load_failure(stored: Mapping[str, Any]) -> Failure:
    return Failure(**_FAILURE.load(stored))


def dump_outcome(outcome: Outcome) -> dict[str, Any]:
    error = None if outcome.error is None else dump_failure(outcome.error)
    return _OUTCOME.dump(outcome) | {"status": outcome.status.value, "error": error}


def load_outcome(stored: Mapping[str, Any]) -> Outcome:
    values = _OUTCOME.load(stored)
    error = None if values["error"] is None else load_failure(values["error"])
    return Outcome(load_status(values["status"]), values["exit_code"], error)
