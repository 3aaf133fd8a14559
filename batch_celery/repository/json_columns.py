"""Column types for the library's own JSON. Each subclass of `Json` is one stored format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from batch_celery.db.dialects import BY_NAME, Dialect
from batch_celery.model.results import Failure, Outcome
from batch_celery.model.stored import VERSION_KEY, Format
from batch_celery.repository import formats


class Json(sa.TypeDecorator[Any]):
    """Plain data, kept as text because PostgreSQL's jsonb refuses some strings."""

    impl = sa.Text
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.types.TypeEngine[Any]:
        return BY_NAME.get(dialect.name, Dialect).long_text_type

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(self.dump(value), separators=(",", ":"))

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else self.load(json.loads(value))

    def dump(self, value: Any) -> Any:
        return value

    def load(self, stored: Any) -> Any:
        return stored


class FailureJson(Json):
    cache_ok = True

    def dump(self, value: Failure) -> dict[str, Any]:
        return formats.dump_failure(value)

    def load(self, stored: dict[str, Any]) -> Failure:
        return formats.load_failure(stored)


class OutcomeJson(Json):
    cache_ok = True

    def dump(self, value: Outcome) -> dict[str, Any]:
        return formats.dump_outcome(value)

    def load(self, stored: dict[str, Any]) -> Outcome:
        return formats.load_outcome(stored)


class _ListsByName(Json):
    """A list of texts for each name. They are nested under `key`, since a user may choose the name "v"."""

    format: Format
    key: str

    def dump(self, value: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        return self.format.stamp({self.key: dict(value)})

    def load(self, stored: dict[str, Any] | list[str]) -> dict[str, list[str]]:
        # Version 1 had no version key and no nesting. It was a list of names if they had no texts.
        if isinstance(stored, list):
            return {name: [] for name in stored}
        if isinstance(stored.get(VERSION_KEY, []), list):
            return stored
        lists: dict[str, list[str]] = self.format.open(stored)[self.key]
        return lists


class JobStateWritersJson(_ListsByName):
    """For each key of `job_state`, the steps that wrote its present value."""

    cache_ok = True
    format, key = Format("list of the writers of job_state", version=2), "writers"


class NodeJobsJson(_ListsByName):
    """For each job that a node has, the keys of its steps."""

    cache_ok = True
    format, key = Format("list of a node's jobs", version=2), "jobs"
