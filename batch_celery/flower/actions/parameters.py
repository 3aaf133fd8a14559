"""A job's parameters as the fields of a form, and back."""

import ast
import json
import re
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from batch_celery.errors import InvalidParameters
from batch_celery.flower import theme
from batch_celery.flower.actions.forms import Field, Invalid, Values
from batch_celery.flower.versions import Version
from batch_celery.model.param_words import parse_params
from batch_celery.model.params import is_secret
from batch_celery.model.text import storable, without_secrets

_Checked = TypeVar("_Checked")
_WORDS = "_parameters"
_UNSET = object()
_WHOLE = 2**31
_TEXTS = ("str", "Path", "pathlib.Path | str", "SecretStr", "SecretBytes")
_COLLECTIONS = ("list", "dict", "set", "frozenset", "tuple", "Sequence", "Mapping", "collections.abc.")
_ANNOTATED = re.compile(r"^Annotated\[(?:\w+\.)*(\w+),.*", re.DOTALL)
_HINTS = {
    "str": "Text",
    "int": "A whole number",
    "float": "A number",
    "Decimal": "A number, such as 12.50",
    "date": "A date",
    "datetime": "A time, such as 2026-03-02T18:00+01:00",
    "time": "A time of day, such as 18:00",
    "timedelta": "A duration, such as 01:30:00 or P2D",
    "Path": "A path",
    "pathlib.Path | str": "A path or a URL",
    "SecretStr": "Text",
    "SecretBytes": "Text",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    value: object
    """What it has if the field is left alone."""
    is_optional: bool
    is_computed: bool
    choices: Mapping[str, object]
    about: str

    @property
    def is_hidden(self) -> bool:
        holds_secret = self.value is not _UNSET and _text(without_secrets(self.value)) != _text(self.value)
        return holds_secret or is_secret(self.name, self.type)

    @property
    def text(self) -> str:
        return "" if self.value is _UNSET or self.is_hidden else _text(self.value)

    def field(self) -> Field:
        is_json = self.type.startswith(_COLLECTIONS) or isinstance(self.value, list | dict)
        hint = f"{self.type}, as JSON" if is_json else _HINTS.get(self.type, self.type)
        sentences = [self.about, "" if self.choices or (self.about and hint == "Text") else hint]
        if self.is_hidden and self.value not in (_UNSET, None):
            sentences.append(f"Leave it empty to keep {theme.shown(without_secrets(self.value, self.name), 200)}")
        elif self.value is _UNSET and self.is_computed:
            sentences.append("Leave it empty to have the job compute it")
        elif self.is_optional:
            sentences.append("It may be left empty")
        required = self.value is _UNSET and not self.is_optional and not self.is_computed
        about = " ".join(f"{each.rstrip('.')}." for each in sentences if each)
        field = Field(self.name, self.name, "text", self.text, about, required)
        if self.is_hidden:
            return replace(field, kind="password")
        if self.choices:
            # The present value may be one that the job no longer offers.
            choices = dict.fromkeys([*([""] if self.is_optional else []), *self.choices, self.text])
            return replace(field, kind="select", choices=list(choices))
        if is_json or "\n" in self.text:
            return replace(field, kind="textarea")
        return replace(field, kind="date") if self.type == "date" else field

    def parse(self, text: str) -> object:
        """Text stays text, for the job's model to convert. `_UNSET` means that the field was left alone."""
        if text == self.text:
            return None if self.value is _UNSET and self.is_optional and not self.is_computed else _UNSET
        if text in self.choices:
            return self.choices[text]
        if not text and (self.is_optional or self.type != "str"):
            if not self.is_optional:
                raise Invalid({self.name: "This cannot be empty."})
            return None
        if self.type in _HINTS:
            return text if self.type in _TEXTS else text.strip()
        try:
            return json.loads(text) if text.lstrip().startswith(("[", "{")) else self._not_json(text)
        except (ValueError, RecursionError) as error:
            return self._not_json(text, f": {error}")

    def _not_json(self, text: str, why: str = "") -> str:
        if self.type.startswith(_COLLECTIONS) and "|" not in self.type:
            raise Invalid({self.name: f'This is not a JSON list or object{why}. Write ["a", "b"] or {{"a": 1}}.'})
        return text


class ParameterFields:
    """With `stored`, the parameters of an execution, these are only the ones that its restart may change."""

    def __init__(self, version: Version, stored: Mapping[str, Any] | None = None) -> None:
        described, files = version.graph["params"], version.graph.get("files", {})
        self.takes_any = described is None and stored is None
        if self.takes_any:
            described = {name: {"type": "str", "optional": not needed} for name, needed in files.items()}
        self.parameters = [
            Parameter(
                name,
                _ANNOTATED.sub(r"\1", spec["type"]),
                (stored or {}).get(name, spec.get("default", _UNSET)),
                # Without the job's code nothing can be computed, and an empty field must not pass for that.
                spec["optional"] and (version.has_validators or stored is not None or "computed" not in spec),
                version.has_validators and "computed" in spec,
                _choices(version, name, _ANNOTATED.sub(r"\1", spec["type"])),
                _about(version, name, is_file=name in files),
            )
            for name, spec in (described or {}).items()
            if stored is None or not spec["identifying"]
        ]

    @property
    def fields(self) -> list[Field]:
        fields = sorted((each.field() for each in self.parameters), key=lambda field: not field.required)
        if self.takes_any:
            about = "This job does not declare them. One on a line: KEY=VALUE for text, and KEY:=JSON for the rest."
            fields.append(Field(_WORDS, "Other parameters" if fields else "Parameters", "textarea", help=about))
        return fields

    def read(self, values: Values, check: Callable[[dict[str, object]], _Checked]) -> _Checked:
        """Have the job check what was changed. The form is shown again with all problems, each at its field."""
        changes, errors = self._changes(values)
        try:
            checked = check(changes)
        except InvalidParameters as error:
            if error.problems and {each.name for each in self.parameters}.issuperset(error.problems):
                raise Invalid({**error.problems, **errors}) from None
            raise Invalid(errors or {"": str(error)}) from None
        if errors:
            raise Invalid(errors)
        return checked

    def _changes(self, values: Values) -> tuple[dict[str, object], dict[str, str]]:
        """What was left alone is left out, so a default stays a default and a secret stays as it is."""
        found: dict[str, object] = {}
        errors: dict[str, str] = {}
        for each in self.parameters:
            try:
                value = each.parse(values[each.name])
            except Invalid as invalid:
                errors.update(invalid.errors)
            else:
                if value is not _UNSET and not (self.takes_any and value is None):
                    found[each.name] = value
        try:
            words = [line.strip() for line in values.get(_WORDS, "").split("\n") if line.strip()]
            found = parse_params(words) | found
        except InvalidParameters as error:
            errors[_WORDS] = str(error)
        return found, errors


def _text(value: object) -> str:
    """As a browser would send it back."""
    plain = "" if value is None else to_jsonable_python(value, bytes_mode="hex", fallback=str)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return storable(text, _WHOLE).replace("\r\n", "\n").replace("\r", "\n")


def _choices(version: Version, name: str, type_name: str) -> dict[str, object]:
    options: list[object] = [True, False] if type_name == "bool" else []
    if type_name.startswith("Literal["):
        with suppress(ValueError, SyntaxError):  # Its values may be an enum's members.
            options = ast.literal_eval(type_name.removeprefix("Literal"))
    elif field := version.params.fields.get(name):
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Enum) and kind.__name__ == type_name:
                options = [member.value for member in kind]
    return {_text(option): option for option in options}


def _about(version: Version, name: str, *, is_file: bool) -> str:
    model = version.params.model
    if model is not None and issubclass(model, BaseModel) and (text := model.model_fields[name].description):
        return text
    return "A file's full path, as the workers see it, or its URL" if is_file else ""
