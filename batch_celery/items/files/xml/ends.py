"""The header and the trailer of an XML file: elements outside its records, whose values are its control totals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.checks.ends import ToNumber
from batch_celery.items.files.control import Control, FromHeader, FromTrailer
from batch_celery.items.files.end_mark import END_MARK
from batch_celery.items.files.xml.names import Name, Outline, Path, RecordPath, found_name, parse_path, show
from batch_celery.items.totals import exact_sum

_LONGEST_TOTAL = 1000


class Place(NamedTuple):
    """Where a total stands: in an element's text, or else in its `attribute`."""

    element: RecordPath
    attribute: Name | None


class EndPaths:
    """What a `Control` means in XML."""

    def __init__(self, control: Control, namespaces: Mapping[str, str]) -> None:
        if control.counts != "items":
            raise DefinitionError("In XML, Control's count is that of the records. Leave counts out.")
        self.control = control
        self.elements = {code: RecordPath.parse(code, namespaces) for code in control.codes}
        self.places: dict[FromHeader | FromTrailer, Place] = {}
        for code, reference in control.references():
            if not isinstance(reference.field, str):
                raise DefinitionError(f"In XML, {reference} needs a path within <{code}>, such as 'Count' or '@count'.")
            path = parse_path(reference.field, namespaces)
            steps = self.elements[code].steps + tuple(name for name in path if not name.is_attribute)
            attribute = next((name for name in path if name.is_attribute), None)
            self.places[reference] = Place(self.elements[code]._replace(steps=steps), attribute)


class StatedTotals:
    """Collects the values at some places. The splitter shows it all that is outside the records."""

    def __init__(self, places: tuple[Place, ...]) -> None:
        self.values: dict[Place, list[str]] = defaultdict(list)
        self.is_export = False
        self._places = places
        self._open: list[Place] = []
        """The places whose text is being read."""

    def enter(self, path: Path, attributes: Mapping[str, str]) -> bool:
        """Whether the element's text is wanted."""
        self._open = []
        for place in self._places:
            if not place.element.matches(path):
                continue
            if (wanted := place.attribute) is None:
                self._open.append(place)
                self.values[place].append("")
            else:
                found = (text for key, text in attributes.items() if wanted.accepts(found_name(key, is_attribute=True)))
                self.values[place] += found
        return bool(self._open)

    def leave(self) -> None:
        self._open = []

    def add_text(self, text: str) -> None:
        for place in self._open:
            if len(self.values[place][-1]) < _LONGEST_TOTAL:
                self.values[place][-1] += text

    def add_comment(self, text: str) -> None:
        self.is_export |= text.strip() == END_MARK


class EndElements:
    def __init__(self, name: str, paths: EndPaths, document: Outline, stated: StatedTotals) -> None:
        self._name, self._paths, self._stated, self.is_export = name, paths, stated, stated.is_export
        self._outside = _outside_records(document, ())
        for code, element in () if self.is_export else paths.elements.items():
            if not any(map(element.matches, self._outside)):
                raise InputError(
                    f"{name} has no {paths.control.codes[code]} {code!r}. Outside its records it has "
                    f"{show(self._outside) or 'nothing'}. Check the file, and the name in Control."
                )

    def total(self, reference: FromHeader | FromTrailer, to_number: ToNumber) -> int | Decimal:
        """A file may have several batches of records, each with a total of its own. Those are added up."""
        control = self._paths.control
        where = f"{self._name}: the {control.word_for(reference)} {control.code_for(reference)!r}"
        if not (texts := self._stated.values.get(self._paths.places[reference])):
            raise InputError(
                f"{where} has no {reference.field!r}. Check the file, and the path in Control, which is like 'Count' "
                "for an element and '@count' for an attribute."
            )
        try:
            return exact_sum([to_number(text.strip()) for text in texts])
        except ValueError as error:
            raise InputError(f"{where} cannot be read: {reference.field!r}: {error}.") from None

    def count(self, items: int) -> int:
        return items


def _outside_records(outline: Outline, above: Path) -> list[Path]:
    paths = []
    for name, child in outline.below():
        if not (name.is_attribute or child.is_record):
            paths += [(*above, name), *_outside_records(child, (*above, name))]
    return paths
