"""Finds the fields of a row type within XML records, and makes the items."""

from __future__ import annotations

import copy
import dataclasses
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NotRequired, get_args, get_origin
from xml.etree.ElementTree import Element

import pydantic

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.layouts import Faults
from batch_celery.items.files.rows import Field, RowSpec, RowType, unwrap
from batch_celery.items.files.text_columns import ColumnParser, build_all
from batch_celery.items.files.xml.names import Outline, Path, parse_field_path, show
from batch_celery.items.values import Formats

_SPACE = " \t\r\n"
_NIL = "{http://www.w3.org/2001/XMLSchema-instance}nil"


@dataclasses.dataclass(frozen=True)
class _Wanted:
    """A field, and where the user says that it is. For a list, `field` and `shape` describe one member."""

    field: Field
    up: int
    """How many levels above the record its path starts."""
    path: Path
    label: str
    is_list: bool
    may_be_absent: bool
    shape: Shape | None
    """Its own fields, if it is a row itself."""


class Shape:
    """A row type with the path of each field. `paths` has those that differ from their field's name."""

    def __init__(
        self, row: RowType, paths: Mapping[str, str], namespaces: Mapping[str, str], within: tuple[object, ...] = ()
    ) -> None:
        if row in within:
            raise DefinitionError(f"row cannot contain itself, as {row!r} does. Give each level its own type.")
        hints = _hints(row)
        self.wanted = []
        if unknown := [name for name in paths if name.partition(".")[0] not in hints and name not in hints]:
            raise DefinitionError(f"paths names {unknown[0]!r}, but the fields are {', '.join(map(repr, hints))}.")
        plain = {name: _member(hint) for name, hint in hints.items()}
        nested = {name for name, (member, is_list) in plain.items() if is_list or _is_row(member)}
        self.row_spec = RowSpec(row, not_text=nested)
        for field in self.row_spec.fields:
            member, is_list = plain[field.name]
            label, shape = paths.get(field.name, field.name), None
            may_be_absent = is_list or field.nullable or not field.required
            if _is_row(member):
                prefix = f"{field.name}."
                inner = {name.removeprefix(prefix): path for name, path in paths.items() if name.startswith(prefix)}
                if label.rpartition("/")[2].startswith("@"):
                    raise DefinitionError(f"Field {field.name!r} is a row itself, so {label!r} must be an element.")
                shape = Shape(member, inner, namespaces, (*within, row))
            elif is_list:
                (field,) = RowSpec({field.name: member}).fields
            up, path = parse_field_path(label, namespaces)
            if up and within:
                raise DefinitionError(f"Only a field of the record itself may begin with ../, so {label!r} cannot.")
            self.wanted.append(_Wanted(field, up, path, label, is_list, may_be_absent, shape))

    def only(self, names: Collection[str]) -> Shape:
        shape = copy.copy(self)
        shape.wanted = [each for each in self.wanted if each.field.name in names]
        return shape


class Binding:
    """A shape, matched to the names that one file has. `outlines` are those of the records, their parents and so on."""

    def __init__(
        self, shape: Shape, outlines: Sequence[Outline], formats: Formats, where: str, ignore_extra: bool | None
    ) -> None:
        self.build = shape.row_spec.build
        self._fields: list[tuple[_Wanted, Path | None, ColumnParser | Binding]] = []
        for wanted in shape.wanted:
            path, below = _locate(wanted, outline := outlines[wanted.up], where)
            if path is None and not wanted.may_be_absent:
                there = f"At {'../' * wanted.up} they" if wanted.up else "They"
                raise InputError(
                    f"{where} has {wanted.label!r}. {there} have {show(_leaves(outline)) or 'only text'}. Mend the "
                    f"name, or say where it is: paths={{{wanted.field.name!r}: ...}}."
                )
            own = dataclasses.replace(formats, has_thousandths=wanted.field.has_thousandths)
            if wanted.shape is None or path is None:
                self._fields.append((wanted, path, ColumnParser(wanted.field, own, has_nulls=False)))
            else:
                inner = Binding(wanted.shape, [below], formats, f"{where}'s {wanted.label!r}", ignore_extra)
                self._fields.append((wanted, path, inner))
        self._check_extra(outlines[0], where, ignore_extra)

    def _check_extra(self, outline: Outline, where: str, ignore_extra: bool | None) -> None:
        """As with the columns of a CSV file: if a field is found nowhere, an unknown name may be it, misspelt."""
        own = [(wanted, path) for wanted, path, _ in self._fields if not wanted.up]
        used = {path for _, path in own}
        whole = {path for wanted, path in own if wanted.shape}
        extra = [
            path
            for path in _leaves(outline)
            if path not in used and not any(path[:length] in whole for length in range(len(path)))
        ]
        absent = [wanted.label for wanted, path, _ in self._fields if path is None]
        for wanted, path in own if ignore_extra is None else ():
            twins = [each for each, _ in _matches(wanted.path, outline, loosely=True) if each in extra]
            if path is not None and wanted.may_be_absent and twins:
                raise InputError(
                    f"{where} makes clear which is {wanted.label!r}: {show([path, *twins])}. Mend the file, or set "
                    "ignore_extra=True to read only the first."
                )
        if extra and (ignore_extra is False or (ignore_extra is None and absent)):
            doubt = f"has {', '.join(map(repr, absent))}" if absent else "fits the row type"
            raise InputError(
                f"{where} {doubt}, and there is no field for {show(extra)}. Mend the names or paths, or set "
                "ignore_extra=True to leave those values out."
            )

    def items(self, levels: Sequence[Sequence[Element]], faults: Faults) -> list[object]:
        """`levels` has the records, then the parent of each, and so on."""
        rows: list[Any] = [{} for _ in levels[0]]
        for wanted, path, parser in self._fields:
            found = [[] if path is None else _find(element, path) for element in levels[wanted.up]]
            owners = [index for index, each in enumerate(found) for _ in each]
            own_faults: Faults = {}
            values = iter(_parse(parser, [one for each in found for one in each], wanted.label, own_faults))
            for place, fault in sorted(own_faults.items()):
                faults.setdefault(owners[place], fault)
            for index, (row, each) in enumerate(zip(rows, found, strict=True)):
                if len(each) == 1 and not wanted.is_list:
                    row[wanted.field.name] = next(values)
                elif wanted.is_list:
                    row[wanted.field.name] = list(islice(values, len(each)))
                elif each:
                    list(islice(values, len(each)))
                    advice = "Mend the record, or make the field a list"
                    faults.setdefault(index, ValueError(f"{wanted.label!r} is there {len(each)} times. {advice}"))
                elif wanted.field.nullable or wanted.field.default:
                    row[wanted.field.name] = (wanted.field.default or wanted.field.empty)()
                elif wanted.field.required:
                    faults.setdefault(index, ValueError(f"the record lacks {wanted.label!r}"))
        return rows if self.build is None else build_all(self.build, rows, faults)


def _parse(parser: ColumnParser | Binding, found: list[Any], label: str, faults: Faults) -> Sequence[object]:
    if isinstance(parser, Binding):
        return parser.items([found], faults)
    texts = []
    for each in found:
        if isinstance(each, str):
            texts.append(each.strip(_SPACE))
        elif not len(each):
            texts.append((each.text or "").strip(_SPACE))
        else:
            if not "".join(filter(None, [each.text, *(child.tail for child in each)])).strip(_SPACE):
                faults[len(texts)] = ValueError(f"{label!r} holds elements, not a value. Give the path of one")
            texts.append("".join(each.itertext()).strip(_SPACE))
    return parser(texts, label, faults) if texts else []


def _find(element: Element, path: Path) -> list[Any]:
    """The elements at `path`, or the values of the attribute. An element that is marked as nil is not there."""
    found = [element]
    for name in path:
        tag = name.tag
        if name.is_attribute:
            return [value for each in found if (value := each.get(tag)) is not None]
        found = [child for each in found for child in each if child.tag == tag]
    return [each for each in found if each.get(_NIL) not in ("true", "1")]


def _locate(wanted: _Wanted, outline: Outline, where: str) -> tuple[Path | None, Outline]:
    """The file's own names for a field's path. Case, hyphens and underscores count only to break a tie."""
    paths = [wanted.path]
    if len(wanted.path) == 1 and not (wanted.path[0].is_attribute or wanted.shape or wanted.label.startswith(".")):
        paths.append((wanted.path[0]._replace(is_attribute=True),))
    for loosely in (False, True):
        found = [each for path in paths for each in _matches(path, outline, loosely)]
        if len(found) > 1:
            raise InputError(
                f"{where} makes clear which is {wanted.label!r}: {show([path for path, _ in found])}. Give the path of "
                "one in paths, with ./ before an element."
            )
        if found:
            return found[0]
    return None, Outline()


def _matches(path: Path, outline: Outline, loosely: bool) -> Iterator[tuple[Path, Outline]]:
    if not path:
        yield (), outline
        return
    for name, below in outline.below():
        if path[0].accepts(name, loosely=loosely):
            yield from (((name, *rest), end) for rest, end in _matches(path[1:], below, loosely))


def _leaves(outline: Outline) -> list[Path]:
    return [path for path, below in outline.walk() if not below.children]


def _hints(row: RowType) -> Mapping[str, Any]:
    """The type of each field, by the name that `RowSpec` gives it."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, type) and issubclass(row, pydantic.BaseModel):
        return {
            info.validation_alias if isinstance(info.validation_alias, str) else name: info.annotation
            for name, info in row.model_fields.items()
        }
    return typing.get_type_hints(row, include_extras=True) if _is_row(row) else {}


def _member(hint: Any) -> tuple[Any, bool]:
    """The type of a field or of its members, and whether it is a list."""
    if isinstance(hint, Mapping):
        return hint, False
    base = unwrap(get_args(hint)[0] if get_origin(hint) is NotRequired else hint)[0]
    if base is list or get_origin(base) is list:
        return next(iter(get_args(base)), str), True
    return base, False


def _is_row(hint: object) -> bool:
    is_class = isinstance(hint, type) and (dataclasses.is_dataclass(hint) or issubclass(hint, pydantic.BaseModel))
    return is_class or isinstance(hint, Mapping)
