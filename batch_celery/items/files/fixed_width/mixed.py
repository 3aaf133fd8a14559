"""Parses a fixed-width file with several kinds of record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from batch_celery.errors import InputError
from batch_celery.items.files.control import Control
from batch_celery.items.files.end_mark import UNCLEAR_DECIMAL, Spelling
from batch_celery.items.files.fixed_width.lines import FixedLayout, LineOptions
from batch_celery.items.files.fixed_width.records import TYPE_FIELD, RecordTypes
from batch_celery.items.files.layouts import Faults, Layout
from batch_celery.items.files.text_files import TextFile

_SAMPLE_LINES = 200


class MixedLayout(Layout):
    """Hands each line to the `FixedLayout` of its code. A line whose code has no layout is no record."""

    def __init__(
        self,
        types: RecordTypes,
        options: LineOptions,
        control: Control | None,
        file: TextFile,
        bom: int,
        header: list[str],
        body: list[tuple[int, str]],
    ) -> None:
        text = "".join(header)
        super().__init__(bom + len(text.encode()), len(header) + 1, text.rstrip("\r\n") or None)
        self._types, self._path = types, file.path
        self._byte_encoding = file.encoding if options.unit == "bytes" and types.start else None
        self._ends = {} if control is None else control.codes
        self._left_out = set(types.codes) - types.layouts.keys() - self._ends.keys()
        samples: dict[str, dict[int, str]] = defaultdict(dict)
        for number, line in body:
            if len(sample := samples[self.code_of(line)]) < _SAMPLE_LINES:
                sample[number] = line

        def kinds(spelling: Spelling) -> dict[str, FixedLayout]:
            own = options._replace(spelling=spelling)
            return {code: FixedLayout(each, own, file, 0, [], samples[code]) for code, each in types.layouts.items()}

        self.spelling, self._kinds = options.spelling, kinds(options.spelling)
        shown = {mark for kind in self._kinds.values() if (mark := kind.guesses.get("decimal shown"))}
        if shown == {","} and self.spelling.decimal != ",":
            # A kind whose own records show no mark must not take 1.234 for a fraction.
            self._kinds = kinds(self.spelling._replace(decimal=",", is_assumed=True))
        for kind in self._kinds.values():
            self.guesses |= kind.guesses
        if len(shown) > 1:
            self.guesses[UNCLEAR_DECIMAL] = ""
        given = types.layouts.keys() - self._ends.keys()
        self._labelled = {code for code in given if len(given) > 1 and types.code_columns[code] is None}
        """The codes whose dicts could not otherwise be told from those of other records."""

    def code_of(self, record: str) -> str:
        """The code of a record, or "" if it is none of the known ones."""
        if self._byte_encoding is not None:
            rest = record.encode(self._byte_encoding)[self._types.start :].decode(self._byte_encoding, "replace")
        else:
            rest = record[self._types.start :]
        for code in self._types.codes:
            if rest.startswith(code):
                return code
        return ""

    def fields_of(self, record: str) -> Mapping[str | int, object]:
        """The values of a header or a trailer. Raises ValueError if it cannot be read."""
        faults: Faults = {}
        (values,) = self._kinds[self.code_of(record)].parse(record.encode(), faults)
        if faults:
            raise ValueError(str(faults[0]))
        assert isinstance(values, dict)
        return values

    def extents(self, data: bytes) -> list[tuple[int, int]]:
        if not self._left_out:
            return super().extents(data)
        lines = enumerate(data.splitlines())
        return [(n, n + 1) for n, line in lines if line.strip() and self.code_of(line.decode()) not in self._left_out]

    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        by_code: dict[str, dict[int, bytes]] = defaultdict(dict)
        count = 0
        for line in filter(bytes.strip, data.splitlines()):
            if (code := self.code_of(line.decode())) not in self._left_out:
                by_code[code][count] = line
                count += 1
        items: list[object] = [None] * count
        for code, lines in by_code.items():
            if not code or code in self._ends:
                faults.update({index: self._out_of_place(code, line) for index, line in lines.items()})
                continue
            own: Faults = {}
            parsed = self._kinds[code].parse(b"\n".join(lines.values()), own)
            for place, (index, item) in enumerate(zip(lines, parsed, strict=True)):
                items[index] = {TYPE_FIELD: code, **item} if code in self._labelled and type(item) is dict else item
                if place in own:
                    faults[index] = own[place]
        return items

    def _out_of_place(self, code: str, line: bytes) -> Exception:
        if code:
            return InputError(f"a {self._ends[code]} {code!r} stands among the records, as if two files were joined")
        found = line.decode()[self._types.start :][: max(map(len, self._types.codes))]
        return ValueError(
            f"the record's code is {found!r}, and layouts has {', '.join(map(repr, self._types.codes))}. Add its "
            "layout, or None to leave such records out"
        )
