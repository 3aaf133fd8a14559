"""Row types: the fields of a dataclass, a pydantic model or a mapping of names to types."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, NotRequired, TypeAlias, get_args, get_origin

import pydantic

from batch_celery.errors import DefinitionError
from batch_celery.items.mappings import normalized_name
from batch_celery.items.values import TYPES

RowType: TypeAlias = type | Mapping[str, object]


@dataclasses.dataclass(frozen=True)
class Scale:
    """In `Annotated`, says how many decimal places a number is stored with. It checks nothing."""

    decimal_places: int


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: type | None
    """The type that the text is parsed to, if it is one that `values` knows."""
    convert: Callable[[Any], object] | None
    """Checks the parsed value. If `kind` is None, it does the whole conversion from text."""
    nullable: bool
    required: bool
    """Whether the input must have it."""
    default: Callable[[], object] | None
    has_thousandths: bool = True
    """False if it is limited to fewer than three decimal places."""

    def empty(self) -> object:
        """The value of an empty cell."""
        if self.nullable:
            return None
        if self.default is None:
            raise ValueError("a value is needed, but it is empty")
        return self.default()


class RowSpec:
    """The fields of a row type, and the function that builds an item from their values."""

    def __init__(self, row: RowType, not_text: Collection[str] = ()) -> None:
        """`not_text` names the fields, such as lists, whose values the reader makes itself."""
        self.build: Callable[[dict[str, object]], object] | None = None
        """Makes the item from a dict of its values. None if that dict is the item."""
        self.keeps_values = dataclasses.is_dataclass(row) and not (
            hasattr(row, "__post_init__") or hasattr(row, "__pydantic_validator__")
        )
        """Whether `build` is sure to change no value."""
        self._row = row
        if isinstance(row, Mapping):
            self.fields = [_field(name, hint, None, name not in not_text) for name, hint in row.items()]
        elif isinstance(row, type) and issubclass(row, pydantic.BaseModel):
            self.fields = _model_fields(row)
            self.build = partial(row.model_validate, by_alias=True)
        elif isinstance(row, type) and dataclasses.is_dataclass(row):
            hints = typing.get_type_hints(row, include_extras=True)
            given = [each for each in dataclasses.fields(row) if each.init]
            self.fields = [_field(f.name, hints[f.name], _default(f), f.name not in not_text) for f in given]
            self.build = lambda values: row(**values)
        else:
            raise DefinitionError(f"row must be a dataclass, a pydantic model or a mapping of names to types: {row!r}.")
        if not self.fields:
            raise DefinitionError(f"row must have at least one field: {row!r}.")

    def giving_dicts(self) -> RowSpec:
        row_spec = copy.copy(self)
        row_spec.build = None
        return row_spec

    def positional_class(self, names: Sequence[str]) -> type | None:
        """The plain dataclass, if it takes these fields by position. That is twice as fast as `build`."""
        if self.build is None or not self.keeps_values or not isinstance(self._row, type):
            return None
        parameters = inspect.signature(self._row, follow_wrapped=False).parameters.values()
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        return self._row if positional[: len(names)] == list(names) else None

    def match(self, names: Sequence[str]) -> dict[int, Field]:
        """The field for each name that has one, by position. Case, spaces and hyphens count only to break a tie."""
        exact = {field.name: field for field in self.fields}
        found = {index: exact.pop(name) for index, name in enumerate(names) if name in exact}
        loose = [normalized_name(name) if index not in found else None for index, name in enumerate(names)]
        wanted = [normalized_name(name) for name in exact]
        for key, field in zip(wanted, exact.values(), strict=True):
            if key and loose.count(key) == 1 and wanted.count(key) == 1:
                found[loose.index(key)] = field
        return dict(sorted(found.items(), key=lambda pair: self.fields.index(pair[1])))


def reason(error: Exception) -> str:
    """An error of user code or of pydantic, on one line."""
    if isinstance(error, pydantic.ValidationError):
        return "; ".join(map(_problem, error.errors()))
    return str(error) if isinstance(error, ValueError) else repr(error)


def _problem(problem: Mapping[str, Any]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if problem["loc"]:
        return f"column {'.'.join(map(str, problem['loc']))!r}: {message}"
    return f"{message}: {problem['input']!s:.60}"


def _default(field: dataclasses.Field[object]) -> Callable[[], object] | None:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory
    return None if field.default is dataclasses.MISSING else lambda: field.default


def _model_fields(model: type[pydantic.BaseModel]) -> list[Field]:
    decorators = model.__pydantic_decorators__.field_validators.values()
    raw = {name for decorator in decorators if decorator.info.mode != "after" for name in decorator.info.fields}
    fields = []
    for name, info in model.model_fields.items():
        column = info.validation_alias if isinstance(info.validation_alias, str) else name
        default = None if info.is_required() else partial(info.get_default, call_default_factory=True)
        base, nullable, extras = unwrap(info.annotation)
        extras += info.metadata
        kind = None if raw & {name, "*"} else _kind(base, extras)
        fields.append(Field(column, kind, None, nullable, default is None, default, _has_thousandths(extras)))
    return fields


def _field(name: str, hint: Any, default: Callable[[], object] | None, is_text: bool) -> Field:
    required = default is None and get_origin(hint) is not NotRequired
    hint = get_args(hint)[0] if get_origin(hint) is NotRequired else hint
    if isinstance(hint, types.FunctionType | types.BuiltinFunctionType | types.MethodType | partial):
        return Field(name, None, hint, True, required, default)
    base, nullable, extras = unwrap(hint)
    if not is_text:
        return Field(name, None, None, nullable, required, default)
    kind = _kind(base, extras)
    has_checks = any(not isinstance(extra, Scale) for extra in extras)
    try:
        convert = None if kind and not has_checks else pydantic.TypeAdapter(hint).validator.validate_python
    except pydantic.PydanticUserError:
        raise DefinitionError(
            f"Field {name!r} has the type {hint!r}, which cannot be made from text. Read it as str, and convert it in "
            "the processor."
        ) from None
    return Field(name, kind, convert, nullable, required, default, _has_thousandths(extras))


def _has_thousandths(extras: list[object]) -> bool:
    limits = [limit for extra in extras for limit in getattr(extra, "metadata", [extra])]
    places = [getattr(limit, "decimal_places", None) for limit in limits]
    return all(count is None or count >= 3 for count in places)


def _kind(base: Any, extras: list[object]) -> type | None:
    # These validators expect the raw text, so it must not be parsed first.
    early = pydantic.BeforeValidator | pydantic.WrapValidator | pydantic.PlainValidator
    return base if base in TYPES and not any(isinstance(extra, early) for extra in extras) else None


def unwrap(hint: Any) -> tuple[Any, bool, list[object]]:
    """The bare type, whether None is allowed beside it, and what `Annotated` adds."""
    if get_origin(hint) is Annotated:
        base, nullable, extras = unwrap(get_args(hint)[0])
        return base, nullable, [*extras, *get_args(hint)[1:]]
    if isinstance(hint, typing.NewType):
        return unwrap(hint.__supertype__)
    if get_origin(hint) in (typing.Union, types.UnionType) and type(None) in get_args(hint):
        others = [member for member in get_args(hint) if member is not type(None)]
        base, _, extras = unwrap(others[0]) if len(others) == 1 else (hint, True, [])
        return base, True, extras
    return hint, False, []
