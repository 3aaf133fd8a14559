"""Keeps the values that paths such as "../Acct/Id" lead to, while their ancestor is open.

The rendering repeats them around each record. So a record stands alone in a partition, a digest or an export of skips.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, NoReturn

from batch_celery.items.files.xml.names import Path, found_name, show
from batch_celery.items.files.xml.tags import end_tags, escaped, start_tag, start_tags
from batch_celery.items.mappings import normalized_name

_MOST_BYTES = 1 << 16
"""For one ancestor. Each of its records gets a copy."""


class Target(NamedTuple):
    """Elements at `steps` below the ancestor `up` levels above a record, or else an `attribute` of that ancestor.

    The names are normalised and have no namespace. A field chooses among what they match, as it does in a record.
    """

    up: int
    steps: tuple[str, ...]
    attribute: str = ""


def targets_of(paths: Iterable[tuple[int, Path]]) -> frozenset[Target]:
    """An element is kept whole, so a target within another is left out."""
    targets = set()
    for up, path in paths:
        steps = _steps(tuple(name for name in path if not name.is_attribute))
        targets.add(Target(up, steps, "" if steps else normalized_name(path[0].local)))
    return frozenset(
        each
        for each in targets
        if not any(Target(each.up, each.steps[:length]) in targets for length in range(1, len(each.steps)))
    )


class Surroundings(NamedTuple):
    """The tags and values that enclose a record."""

    header: str
    """Those that stand once, on the rendering's first line."""
    before: bytes
    after: bytes


class _Open:
    def __init__(self, path: Path, attributes: Mapping[str, str]) -> None:
        self.path, self.attributes, self.has_record = path, attributes, False
        self.values: dict[int, bytearray] = defaultdict(bytearray)
        """By how far down its records would be, which is not known until the first one comes."""
        self.copies: list[tuple[bytearray, str]] = []
        """The values of which this element is a part, each with the end tags that are due when it ends."""


class Ancestors:
    """The splitter shows it all that is outside the records."""

    def __init__(self, targets: frozenset[Target], fail: Callable[[str], NoReturn]) -> None:
        self._targets, self._fail = targets, fail
        self._highest = max(each.up for each in targets)
        self._open: list[_Open] = []
        self._matches: dict[Path, list[Target]] = {}
        self._record: Path = ()
        self._surroundings: Surroundings | None = None

    @property
    def wants_text(self) -> bool:
        return bool(self._open and self._open[-1].copies)

    def enter(self, path: Path, attributes: Mapping[str, str]) -> None:
        element, name = _Open(path, attributes), path[-1]
        for value, _ in self._open[-1].copies if self._open else ():
            _add(value, start_tag(name, attributes, path[-2].namespace))
            element.copies.append((value, f"</{name.local}>"))
        for up, steps, _ in self._targets_at(path):
            ancestor = self._open[-len(steps)]
            if ancestor.has_record and len(ancestor.path) + up == len(self._record):
                self._fail(
                    f"{'../' * up}{'/'.join(each.local for each in path[-len(steps) :])} comes after a record. A path "
                    f"out of a record reaches only what precedes all the records in <{ancestor.path[-1].local}>. "
                    "Leave that field out, or make that element the record, with its children as a list"
                )
            tags = start_tags(path[-len(steps) : -1], None) + start_tag(name, attributes, None)
            _add(ancestor.values[up], tags)
            element.copies.append((ancestor.values[up], end_tags(tags)))
        self._open.append(element)
        self._surroundings = None

    def add_text(self, text: str) -> None:
        for value, _ in self._open[-1].copies:
            _add(value, escaped(text))

    def leave(self) -> None:
        for value, tags in self._open.pop().copies:
            _add(value, tags)
        self._surroundings = None

    def around(self, record: Path) -> Surroundings:
        if record != self._record:
            self._check_reach(record)
            self._record, self._surroundings = record, None
        if self._surroundings is None:
            # A document has one root, so the root's values go into the header.
            top = max(1, len(self._open) - self._highest)
            header = start_tags(record[: top - 1], "") + self._opening(self._open[top - 1])
            before = "".join(map(self._opening, self._open[top:]))
            after = "".join(f"</{name.local}>" for name in reversed(record[top:-1]))
            self._surroundings = Surroundings(header, before.encode(), after.encode())
        return self._surroundings

    def _opening(self, ancestor: _Open) -> str:
        ancestor.has_record, name, up = True, ancestor.path[-1], len(self._record) - len(ancestor.path)
        attributes = {
            key: value
            for key, value in ancestor.attributes.items()
            if Target(up, (), normalized_name(found_name(key).local)) in self._targets
        }
        opening = start_tag(name, attributes, None).encode() + ancestor.values[up]
        if len(opening) > _MOST_BYTES:
            self._fail(
                f"the paths that lead up to <{name.local}> find more than {_MOST_BYTES:,} bytes there, and each record "
                "would get a copy. Give the paths of fewer values"
            )
        return opening.decode()

    def _targets_at(self, path: Path) -> list[Target]:
        if path not in self._matches:
            below_root = _steps(path[1:])
            ending = (each for each in self._targets if each.steps and below_root[-len(each.steps) :] == each.steps)
            self._matches[path] = sorted(ending)
        return self._matches[path]

    def _check_reach(self, record: Path) -> None:
        if self._record and len(record) != len(self._record):
            self._fail(
                f"the records are at different depths, so ../ has no one meaning: {show([self._record, record])}. Set "
                "record to the path of one, with a / before it"
            )
        if self._highest >= len(record):
            self._fail(f"{'../' * self._highest} leads above the root from {show([record])}. Mend the path")
        for up, steps, _ in self._targets:
            if steps and steps[:up] == _steps(record[-up:])[: len(steps)]:
                self._fail(f"a path with {'../' * up} leads back to the records, {show([record])}. Mend the path")


def _steps(path: Path) -> tuple[str, ...]:
    return tuple(normalized_name(name.local) for name in path)


def _add(value: bytearray, text: str) -> None:
    # Too much is a fault only if the element turns out to have records.
    if len(value) <= _MOST_BYTES:
        value += text.encode()
