"""Whether an execution has some values among its parameters.

They are compared here and not in SQL, by the rule that identifies an instance. Equal values can have unequal JSON.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from batch_celery.errors import InvalidParameters, NotStorable
from batch_celery.model import codec
from batch_celery.model.params import ParamsModel
from batch_celery.model.paths import absolute, is_paths
from batch_celery.model.text import redact

_EXPONENT = re.compile(r"[eE][-+][0-9]")


class ParamsFilter:
    def __init__(self, wanted: Mapping[str, Any], model_of: Callable[[str], ParamsModel]) -> None:
        if not isinstance(wanted, Mapping):
            raise InvalidParameters(redact(f"params= takes a dict, but got {wanted!r:.80}."))
        self._wanted, self._model_of = wanted, model_of
        self._by_job: dict[str, list[tuple[str, set[str], Any]]] = {}
        self._traces: dict[str, list[list[str]]] = {}

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def matches(self, job_name: str, stored: str) -> bool:
        if job_name not in self._by_job:
            model = self._model_of(job_name)
            described = model.describe() or {}
            self._by_job[job_name] = [
                (name, _forms(model, name, value), described.get(name, {}).get("default", MISSING))
                for name, value in self._wanted.items()
            ]
            self._traces[job_name] = [
                traces for _, forms, default in self._by_job[job_name] if (traces := _traces(forms, default))
            ]
        # Most of a long history is ruled out here, without decoding it. A number with an exponent leaves no trace.
        for traces in self._traces[job_name]:
            if not any(map(stored.__contains__, traces)) and not _EXPONENT.search(stored):
                return False
        values = codec.loads(stored)
        # A parameter that the job has gained since counts as having had its default.
        return all(
            (value := values.get(name, default)) is not MISSING and _form(value) in forms
            for name, forms, default in self._by_job[job_name]
        )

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


def _traces(forms: set[str], default: object) -> list[str]:
    """Texts of which the stored JSON of any match holds one. Empty if a match may be spelt in too many ways."""
    values = [json.loads(form)["value"] for form in forms]
    if default is not MISSING and _form(default) in forms:
        return []
    if not all(isinstance(each, str) for each in values):
        return []
    if any(each in ("true", "false") or each.endswith("+00:00") or _EXPONENT.search(each) for each in values):
        return []
    return [json.dumps(each)[1:-1] for each in values]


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
