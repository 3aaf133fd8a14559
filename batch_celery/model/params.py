"""Job parameters: their types, and which of them identify an instance."""

import dataclasses
import hashlib
import logging
import re
import typing
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from uuid import UUID

from pydantic import BaseModel, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from batch_celery.errors import DefinitionError, InvalidParameters, NotStorable
from batch_celery.model import codec, limits
from batch_celery.model.caching import cached_property
from batch_celery.model.paths import absolute, is_paths, is_url, url_problem
from batch_celery.model.text import HIDDEN, is_secret_name, redact, suggest, without_secrets

log = logging.getLogger("batch_celery")

# The types that a process without the job's code can still convert to.
_PLAIN = (str, int, float, bool, date, datetime, time, timedelta, Decimal, UUID, Path)
_PORTABLE: dict[str, Any] = {kind.__name__: kind for kind in (*_PLAIN, SecretStr, SecretBytes)}
_SECRET_TYPE = re.compile(r"\bSecret(?:Str|Bytes)\b")
_plain = TypeAdapter[Any](Any).dump_python


class NotIdentifying:
    """`Annotated[int, NotIdentifying]` marks a parameter that may differ between runs of one instance."""


class Params(Mapping[str, Any]):
    """A read-only mapping whose values can also be had as attributes: `params["day"]` or `params.day`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.__values = dict(values)

    def __getitem__(self, name: str) -> Any:
        return self.__values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self:
            raise AttributeError(f"There is no parameter {name!r}; there are {sorted(self)}.")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__values)

    def __len__(self) -> int:
        return len(self.__values)

    def __repr__(self) -> str:
        return repr(self.__values)


@dataclasses.dataclass(frozen=True)
class CheckedParams:
    values: dict[str, Any]
    identifying: dict[str, Any]
    omitted: Sequence[str] = ()
    """The parameters that the launch left to their defaults."""

    @property
    def key(self) -> str:
        return key_of(self.identifying)

    def agrees_with(self, stored: Mapping[str, Any]) -> bool:
        """Whether no identifying value differs from a stored one. The job may have gained or lost parameters since."""
        names = self.identifying.keys() & stored.keys()
        return key_of({name: stored[name] for name in names}) == key_of({name: self.values[name] for name in names})


def key_of(identifying: Mapping[str, Any]) -> str:
    return hashlib.sha256(codec.canonical(identifying).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class _Field:
    annotation: Any
    identifying: bool
    default: Any
    """MISSING where there is none, or where only the job's code can compute it."""
    factory: Callable[[Mapping[str, Any]], Any] | None
    """Computes the default. Pydantic may show it the other values."""


class ParamsModel:
    """Checks parameters against a job's dataclass or pydantic model.

    With no model, every parameter is identifying and none is converted.
    """

    def __init__(
        self, job_name: str, model: type | None, files: Mapping[str, bool] | None = None, paths: Container[str] = ()
    ) -> None:
        self.job_name, self.model, self.files, self._paths = job_name, model, files or {}, paths
        self.fields = {} if model is None else _fields_of(job_name, model)

    @classmethod
    def from_description(
        cls, job_name: str, described: Mapping[str, Any] | None, files: Mapping[str, bool] | None = None
    ) -> "ParamsModel":
        """Stand in for a model whose code is elsewhere. Its validators are not known here."""
        if described is None:
            return cls(job_name, None, files)
        fields = []
        for name, field in described.items():
            kind = _PORTABLE.get(field["type"], Any)
            kind = kind | None if field["optional"] else kind
            annotation = kind if field["identifying"] else typing.Annotated[kind, NotIdentifying]
            default: Any = (lambda value=field["default"]: value) if "default" in field else dataclasses.MISSING
            fields.append((name, annotation, dataclasses.field(default_factory=default)))
        return cls(job_name, dataclasses.make_dataclass("Parameters", fields, kw_only=True), files)

    def describe(self) -> dict[str, Any] | None:
        if self.model is None:
            return None
        described = {}
        for name, field in self.fields.items():
            options = typing.get_args(field.annotation)
            optional = len(options) == 2 and type(None) in options
            kind = next(each for each in options if each is not type(None)) if optional else field.annotation
            type_name = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
            described[name] = {"type": type_name, "optional": optional, "identifying": field.identifying}
            if field.default is not dataclasses.MISSING:
                described[name]["default"] = _plain(field.default)
            elif field.factory is not None:
                described[name]["computed"] = True
        return described

    def check(self, given: object) -> CheckedParams:
        """Validate and convert what a launch was given."""
        if given is None:
            given = {}
        if self.model is not None and isinstance(given, self.model):
            # A pydantic model has been through its validators. A dataclass holds whatever it was given.
            held = {name: getattr(given, name) for name in self.fields}
            values = self._values(given, ()) if isinstance(given, BaseModel) else self._convert(held)
        elif isinstance(given, Mapping):
            values = dict(given) if self.model is None else self._convert(given)
        else:
            raise InvalidParameters(f"The parameters of job {self.job_name!r} must be a dict, but are {given!r:.80}.")
        for name, value in values.items():
            if (name in self.files or name in self._paths) and (problem := url_problem(value)):
                raise InvalidParameters(f"Job {self.job_name!r}: {name} {problem}.")
        for name, needed in self.files.items():
            if (value := values.get(name)) is not None:
                if not is_paths(value):
                    raise InvalidParameters(
                        f"Job {self.job_name!r}: {name}={value!r:.200} must be a path, a pattern or a list of those."
                    )
                values[name] = absolute(value)
            elif needed:
                raise InvalidParameters(
                    f"Job {self.job_name!r} needs the parameter {name!r}, which names its input, but the launch gave "
                    f"{[key for key in values if key != name] or 'none'}. Launch the job with {name}=..."
                )
        try:
            values = codec.loads(codec.dumps(values, "params", limits.PARAMS_BYTES))
        except NotStorable as error:
            raise InvalidParameters(f"Job {self.job_name!r}: {error}") from None
        identifying = {name: values[name] for name in values if self.model is None or self.fields[name].identifying}
        return CheckedParams(values, identifying, self._omitted(given))

    def check_launch(self, given: object) -> CheckedParams:
        """Also warn of a URL's credentials. Only the job's code knows whether it can do without them."""
        checked = self.check(given)
        for name, value in checked.values.items():
            if _has_url_credentials(value):
                _warn_once(self.job_name, name)
        return checked

    def check_stored(self, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> CheckedParams:
        """Validate an execution's values with some changes, leaving out those that the job no longer has."""
        kept = {name: value for name, value in stored.items() if self.model is None or name in self.fields}
        return self.check(kept | dict(changes))

    def restore(self, stored: Mapping[str, Any]) -> Params:
        """Give stored values their declared types again. Validators ran at launch, and might fail if run now."""
        defaults = {name: f.default for name, f in self.fields.items() if f.default is not dataclasses.MISSING}
        defaults |= {
            name: f.factory(defaults | dict(stored))
            for name, f in self.fields.items()
            if f.factory and name not in stored
        }
        adapters = self._field_adapters
        typed = {
            name: adapters[name].validate_python(value) if name in adapters and value is not None else value
            for name, value in stored.items()
        }
        return Params(defaults | typed)

    def check_names(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if self.model is not None and name not in self.fields:
                raise InvalidParameters(
                    f"Job {self.job_name!r} has no parameter {name!r}.{suggest(str(name), self.fields)} {self._takes}"
                )

    @property
    def _takes(self) -> str:
        return f"It takes: {', '.join(self.fields) or 'no parameters'}."

    def _omitted(self, given: object) -> list[str]:
        if isinstance(given, Mapping | BaseModel):
            named = given.model_fields_set if isinstance(given, BaseModel) else given
            return [name for name in self.fields if name not in named]
        # A dataclass does not remember what it was given.
        return [
            name
            for name, f in self.fields.items()
            if getattr(given, name) == (f.factory({}) if f.factory else f.default)
        ]

    def _convert(self, given: Mapping[str, Any]) -> dict[str, Any]:
        self.check_names(given)
        try:
            checked = self._adapter.validate_python(dict(given), by_name=True)
        except ValidationError as error:
            raise self._refusal(error) from None
        return self._values(checked, given)

    def _refusal(self, error: ValidationError) -> InvalidParameters:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            name = str(problem["loc"][0]) if problem["loc"] else ""
            hides = name in self.fields and is_secret(name, str(self.fields[name].annotation))
            problems.setdefault(name, []).append(_explain(problem, hides))
        by_name = {name: redact("; ".join(texts)) for name, texts in problems.items()}
        return InvalidParameters(f"Job {self.job_name!r}: {'; '.join(by_name.values())}. {self._takes}", by_name)

    def _values(self, checked: object, converted: Container[str]) -> dict[str, Any]:
        """Convert defaults too, which pydantic does not. Or `rate: float = 1` and rate=1.0 would be two instances."""
        values = {name: getattr(checked, name) for name in self.fields}
        for name, field in self.fields.items():
            if name not in converted and values[name] is not None and type(values[name]) is not field.annotation:
                with suppress(ValidationError):
                    values[name] = TypeAdapter(field.annotation).validate_python(values[name])
        return {name: _plain(value) for name, value in values.items()}

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.model or dict)

    @cached_property
    def _field_adapters(self) -> dict[str, TypeAdapter[Any]]:
        def is_plain(annotation: object) -> bool:
            if typing.get_origin(annotation) is typing.Annotated:
                return is_plain(typing.get_args(annotation)[0])
            if typing.get_origin(annotation) in (typing.Union, type(int | str), list, dict):
                return all(map(is_plain, typing.get_args(annotation)))
            return annotation in (*_PLAIN, type(None), Any)

        return {name: TypeAdapter(f.annotation) for name, f in self.fields.items() if not is_plain(f.annotation)}


def _has_url_credentials(value: object) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(_has_url_credentials, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and is_url(value) and redact(value) != value


@lru_cache(maxsize=1000)
def _warn_once(job_name: str, name: str) -> None:
    log.warning(
        "Job %r: the parameter %r holds a URL with a password or a signature, which the repository stores unencrypted. "
        "Pass the URL without it, or an id, and have the step add it. To store it all the same, make it a SecretStr.",
        job_name,
        name,
    )


def _fields_of(job_name: str, model: type) -> dict[str, _Field]:
    def identifies(*parts: object) -> bool:
        """`NotIdentifying` counts wherever it stands, as in `Annotated[int, NotIdentifying] | None`."""
        marked = any(part is NotIdentifying or isinstance(part, NotIdentifying) for part in parts)
        return not marked and all(identifies(*typing.get_args(part)) for part in parts)

    if isinstance(model, type) and issubclass(model, BaseModel):
        return {
            name: _Field(
                info.annotation,
                identifies(info.annotation, *info.metadata),
                dataclasses.MISSING if info.is_required() or info.default_factory else info.default,
                info.default_factory and partial(_pydantic_default, info),
            )
            for name, info in model.model_fields.items()
        }
    if isinstance(model, type) and dataclasses.is_dataclass(model):
        bare, marked = typing.get_type_hints(model), typing.get_type_hints(model, include_extras=True)
        return {
            field.name: _Field(
                bare[field.name],
                identifies(marked[field.name]),
                field.default,
                None if field.default_factory is dataclasses.MISSING else partial(_dataclass_default, field),
            )
            for field in dataclasses.fields(model)
            if field.init
        }
    raise DefinitionError(f"Job {job_name!r}: params= takes a dataclass or a pydantic model, but got {model!r}.")


def _pydantic_default(info: FieldInfo, values: Mapping[str, Any]) -> Any:
    return info.get_default(call_default_factory=True, validated_data=dict(values))


def _dataclass_default(field: Any, values: Mapping[str, Any]) -> Any:
    return field.default_factory()


def is_secret(name: str, type_name: str) -> bool:
    return type_name != "bool" and (is_secret_name(name) or _SECRET_TYPE.search(type_name) is not None)


def _explain(problem: Mapping[str, Any], hides: bool) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"the parameter {name!r} is missing"
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    given = HIDDEN if hides else without_secrets(problem["input"], name)
    return f"{name}={given!r:.200}: {reason}" if name else str(reason)
