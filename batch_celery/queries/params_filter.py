"""Whether an execution has some values among its parameters.

They are compared here, by the rule that identifies an instance. Equal values can have unequal JSON, so SQL only rules
out the executions that cannot match.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING
from typing import Any

import sqlalchemy as sa
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from batch_celery.errors import InvalidParameters, NotStorable
from batch_celery.model import codec
from batch_celery.model.params import ParamsModel
from batch_celery.model.paths import absolute, is_paths
from batch_celery.model.text import redact
from batch_celery.repository.schema import executions

_NUMBER = re.compile(r"-?[0-9.]+(?:[eE][-+][0-9]+)?")
_EXPONENTS = ("e+", "e-", "E+", "E-")
_TRACE_CHARACTERS = 200


class ParamsFilter:
    def __init__(self, wanted: Mapping[str, Any], model_of: Callable[[str], ParamsModel]) -> None:
        if not isinstance(wanted, Mapping):
            raise InvalidParameters(redact(f"params= takes a dict, but got {wanted!r:.80}."))
        self._wanted, self._model_of = wanted, model_of
        self._by_job: dict[str, list[tuple[str, set[str], Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def may_match(self, job_names: Iterable[str]) -> sa.ColumnElement[bool]:
        """A condition that every match meets. It spares decoding most of a long history."""
        alike = defaultdict(list)
        for job_name in job_names:
            alike[tuple(_traces(forms, default) for _, forms, default in self._tests(job_name))].append(job_name)

        def has(traces: tuple[str, ...]) -> sa.ColumnElement[bool]:
            return sa.or_(*(executions.c.params.contains(each, autoescape=True) for each in traces))

        return sa.or_(
            sa.false(),
            *(sa.and_(executions.c.job_name.in_(jobs), *map(has, filter(None, key))) for key, jobs in alike.items()),
        )

    def matches(self, job_name: str, stored: str) -> bool:
        values = codec.loads(stored)
        # A parameter that the job has gained since counts as having had its default.
        return all(
            (value := values.get(name, default)) is not MISSING and _form(value) in forms
            for name, forms, default in self._tests(job_name)
        )

    def _tests(self, job_name: str) -> list[tuple[str, set[str], Any]]:
        """The name, the forms of the wanted value, and the default of each parameter."""
        if job_name not in self._by_job:
            model = self._model_of(job_name)
            described = model.describe() or {}
            self._by_job[job_name] = [
                (name, _forms(model, name, value), described.get(name, {}).get("default", MISSING))
                for name, value in self._wanted.items()
            ]
        return self._by_job[job_name]

    def check(self, job_name: str) -> None:
        """Raise InvalidParameters if the job has no such parameter, or could not have such a value.

        Call this only when nothing has matched, since an earlier version of the job may have had it.
        """
        model = self._model_of(job_name)
        model.check_names(self._wanted)
        for name, value in self._wanted.items():
            try:
                _typed(model, name, value)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].rstrip(".")
                raise InvalidParameters(redact(f"Job {job_name!r}: {name}={value!r:.200}: {problem}.")) from None


def _forms(model: ParamsModel, name: str, value: object) -> set[str]:
    """The value as it was given and as the job would convert it. An earlier version may have had another type."""
    values = [value]
    with suppress(ValidationError):
        values.append(_typed(model, name, value))
    if name in model.files:
        values += [absolute(each) for each in values if is_paths(each)]
    forms, problem = set(), None
    for each in values:
        try:
            forms.add(_form(each))
        except NotStorable as error:
            problem = error
    if not forms:
        raise InvalidParameters(redact(f"No execution can have that value of {name!r}. {problem}"))
    return forms


def _traces(forms: set[str], default: object) -> tuple[str, ...]:
    """Texts of which the stored JSON of any match holds one. Empty if a match may be spelt in too many ways."""
    if default is not MISSING and _form(default) in forms:
        return ()
    traces: set[str] = set()
    for value in (json.loads(form)["value"] for form in forms):
        if not isinstance(value, str) or value in ("true", "false") or value.endswith("+00:00"):
            return ()
        if _NUMBER.fullmatch(value):
            if "E" in value:
                return ()
            traces.update(_EXPONENTS)
        traces.add(json.dumps(value)[1:-1][:_TRACE_CHARACTERS])
    return tuple(sorted(traces))


def _typed(model: ParamsModel, name: str, value: object) -> object:
    if name not in model.fields:
        return value
    try:
        adapter = TypeAdapter[Any](model.fields[name].annotation)
        return adapter.dump_python(adapter.validate_python(value))
    except PydanticUserError:  # Only the job's whole model knows this type.
        return value


def _form(value: object) -> str:
    return codec.canonical({"value": value})
