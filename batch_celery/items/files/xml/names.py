"""Names and paths in XML, as the user gives them and as a file has them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from batch_celery.errors import DefinitionError
from batch_celery.items.mappings import normalized_name

_STEP = re.compile(r"(@?)(?:\{([^{}]*)\}|([^\W\d][\w.-]*):)?([^\W\d][\w. -]*)")
_SLASH = re.compile(r"/(?![^{]*\})")
BUILT_IN = {"xml": "http://www.w3.org/XML/1998/namespace", "xsi": "http://www.w3.org/2001/XMLSchema-instance"}


class Name(NamedTuple):
    """An element or an attribute. A `namespace` of None stands for any, and "" for none."""

    local: str
    namespace: str | None
    is_attribute: bool = False

    @property
    def tag(self) -> str:
        """As ElementTree spells it."""
        return f"{{{self.namespace}}}{self.local}" if self.namespace else self.local

    def accepts(self, found: Name, *, loosely: bool = False) -> bool:
        if self.namespace not in (None, found.namespace) or self.is_attribute != found.is_attribute:
            return False
        return normalized_name(self.local) == normalized_name(found.local) if loosely else self.local == found.local


Path = tuple[Name, ...]


class Outline:
    """Which elements and attributes occur below an element, anywhere in the file. The keys are Expat's."""

    __slots__ = ("attributes", "children", "is_record")

    def __init__(self, is_record: bool = False) -> None:
        self.children: dict[str, Outline] = {}
        self.attributes: set[str] = set()
        self.is_record = is_record

    @staticmethod
    def union(outlines: Iterable[Outline]) -> Outline:
        whole, children = Outline(), dict[str, list[Outline]]()
        for outline in outlines:
            whole.attributes |= outline.attributes
            for key, child in outline.children.items():
                children.setdefault(key, []).append(child)
        whole.children = {key: Outline.union(each) for key, each in children.items()}
        return whole

    def below(self) -> list[tuple[Name, Outline]]:
        attributes = [(found_name(key, is_attribute=True), Outline()) for key in sorted(self.attributes)]
        own = [pair for pair in attributes if pair[0].namespace != BUILT_IN["xsi"]]
        return own + [(found_name(key), child) for key, child in self.children.items()]

    def walk(self, above: Path = ()) -> Iterator[tuple[Path, Outline]]:
        for name, child in self.below():
            yield (*above, name), child
            yield from child.walk((*above, name))


def found_name(key: str, *, is_attribute: bool = False) -> Name:
    namespace, _, local = key.rpartition("}")
    return Name(local, namespace, is_attribute)


def parse_path(text: str, namespaces: Mapping[str, str]) -> Path:
    """Read a path such as "Amount/@currency". "." is the element itself, and "./id" a child."""
    path: list[Name] = []
    for step in [] if text == "." else _SLASH.split(text.removeprefix("./")):
        if not (match := _STEP.fullmatch(step)) or (path and path[-1].is_attribute):
            raise DefinitionError(
                f"{text!r} is not a path of element names that may end with an attribute, such as 'price/@currency'. "
                "It cannot hold a condition, and only the path of a field may begin with ../."
            )
        at, namespace, prefix, local = match.groups()
        if prefix and (namespace := {**BUILT_IN, **namespaces}.get(prefix)) is None:
            raise DefinitionError(
                f"{text!r} has the prefix {prefix!r}. Leave it out, or give its URI in namespaces={{{prefix!r}: ...}}."
            )
        path.append(Name(local, namespace, bool(at)))
    return tuple(path)


def parse_field_path(text: str, namespaces: Mapping[str, str]) -> tuple[int, Path]:
    """How many levels a path such as "../Acct/Id" leads up, and its steps from there."""
    rest = re.sub(r"^(\.\./)+(?=[^.])", "", text)
    return (len(text) - len(rest)) // len("../"), parse_path(rest, namespaces)


def show(paths: Sequence[Path]) -> str:
    """Spell paths for a message, with namespaces only if they are needed to tell them apart."""
    short = ["/".join("@" * name.is_attribute + name.local for name in path) for path in paths]
    if len(set(short)) < len(short):
        short = ["/".join(f"{'@' * at}{{{uri or ''}}}{local}" for local, uri, at in path) for path in paths]
    shown = ", ".join(repr(each[-200:]) for each in short[:20])
    return shown if len(short) <= 20 else f"{shown} and {len(short) - 20} more"


class RecordPath(NamedTuple):
    """The `record` option: the last steps of the path to a record."""

    text: str
    steps: Path

    @classmethod
    def parse(cls, text: str, namespaces: Mapping[str, str]) -> RecordPath:
        steps = parse_path(text.lstrip("/"), namespaces) if isinstance(text, str) and text else ()
        if not steps or steps[-1].is_attribute:
            raise DefinitionError(f"record must name an element, as 'order' or 'orders/order' does, not {text!r}.")
        return cls(text, steps)

    @property
    def is_anywhere(self) -> bool:
        return self.text.startswith("//")

    def matches(self, path: Path, *, loosely: bool = False) -> bool:
        """`loosely` ignores namespaces, case, hyphens and underscores."""
        if self.text.startswith("/") and not self.is_anywhere and len(path) != len(self.steps):
            return False
        last = path[-len(self.steps) :]
        steps = [step._replace(namespace=None) for step in self.steps] if loosely else self.steps
        return len(last) == len(steps) and all(
            step.accepts(name, loosely=loosely) for step, name in zip(steps, last, strict=True)
        )
