"""`control=`: the count and the sums that a file must have, and where they come from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, TypeAlias

from batch_celery.errors import DefinitionError
from batch_celery.model.item_protocols import Late


@dataclass(frozen=True)
class FromHeader:
    """A value of the header: a column's name, in CSV also a cell's position from 1, or in XML a path."""

    field: str | int


@dataclass(frozen=True)
class FromTrailer:
    """A value of the trailer: a column's name, in CSV also a cell's position from 1, or in XML a path."""

    field: str | int


Expected: TypeAlias = "FromHeader | FromTrailer | Late[int | Decimal | str]"


@dataclass(frozen=True, kw_only=True)
class Control:
    """What to check before any row is written.

    `header` and `trailer` are the codes of the records with which each file must begin and end. They are no items.
    In XML they name elements, which may stand anywhere outside the records.
    `count` is the number of records, and `sums` has the sum of each field that it names. A total that comes from a
    record holds for its own file. One that is given, as a number, a `Param` or `fn(ctx)`, holds for all files together.
    `counts` says which records are counted: the "items", "all", or a list of codes.
    """

    header: str | None = None
    trailer: str | None = None
    count: Expected | None = None
    sums: Mapping[str, Expected] = field(default_factory=dict)
    counts: Literal["items", "all"] | Sequence[str] = "items"

    def __post_init__(self) -> None:
        for option, code in (("header", self.header), ("trailer", self.trailer)):
            if code is not None and not (isinstance(code, str) and code.strip()):
                raise DefinitionError(f"Control's {option} is the code of that record, such as 'T', not {code!r}.")
        if self.header is not None and self.header == self.trailer:
            raise DefinitionError(f"Control's header and trailer need different codes, but both are {self.header!r}.")
        if not isinstance(self.sums, Mapping):
            raise DefinitionError(f"Control's sums must be like {{'amount': FromTrailer('total')}}, not {self.sums!r}.")
        if isinstance(self.counts, str) and self.counts not in ("items", "all"):
            raise DefinitionError(f"Control's counts must be 'items', 'all' or a list of codes, not {self.counts!r}.")
        if not (self.codes or self.totals):
            raise DefinitionError("Control has nothing to check. Give it a trailer, a header, a count or sums.")
        for expected in self.totals.values():
            if isinstance(expected, FromHeader | FromTrailer) and self.code_for(expected) is None:
                option = "header='H'" if isinstance(expected, FromHeader) else "trailer='T'"
                raise DefinitionError(f"Control has {expected}, so it needs that record's code, as in {option}.")

    @property
    def codes(self) -> dict[str, str]:
        """The word for the header and for the trailer, by their codes."""
        return {code: word for code, word in ((self.header, "header"), (self.trailer, "trailer")) if code is not None}

    @property
    def counted_codes(self) -> Sequence[str]:
        return () if isinstance(self.counts, str) else self.counts

    @property
    def totals(self) -> dict[str | None, Expected]:
        """What is expected for each field's sum. None stands for the count."""
        count: dict[str | None, Expected] = {} if self.count is None else {None: self.count}
        return count | dict(self.sums.items())

    def code_for(self, reference: FromHeader | FromTrailer) -> str | None:
        return self.header if isinstance(reference, FromHeader) else self.trailer

    def word_for(self, reference: FromHeader | FromTrailer) -> str:
        return "header" if isinstance(reference, FromHeader) else "trailer"

    def references(self) -> Iterator[tuple[str, FromHeader | FromTrailer]]:
        """Each total that stands in a record, with that record's code."""
        for expected in self.totals.values():
            if isinstance(expected, FromHeader | FromTrailer):
                yield self.code_for(expected) or "", expected
