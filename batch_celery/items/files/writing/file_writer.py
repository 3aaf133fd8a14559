"""What all writers of text files share: the staged file, its header and trailer, and the totals."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.files.writing.output_path import OutputPath
from batch_celery.items.files.writing.partition_files import partition_path
from batch_celery.items.files.writing.staged_file import StagedFile
from batch_celery.items.mappings import as_mappings
from batch_celery.items.sql.columns import UnfitValue
from batch_celery.items.totals import Totals, exact_number, exact_sum
from batch_celery.model import fingerprints
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Writer, resolve

Header: TypeAlias = Callable[[StepContext], object]
Trailer: TypeAlias = Callable[[Totals, StepContext], object]


class FileOptions(TypedDict, total=False):
    trailer: Trailer | None
    """Gives the file's last record."""
    sums: Sequence[str]
    """The fields whose sums the trailer gets."""


class FileWriter(Writer[Any]):
    """A subclass turns items into bytes. `header` gives the file's first record."""

    _file: StagedFile

    def __init__(
        self,
        path: Late[str | os.PathLike[str]],
        header: Header | None,
        encoding: str,
        *,
        trailer: Trailer | None = None,
        sums: Sequence[str] = (),
    ) -> None:
        for option, function, takes in (("header", header, "ctx"), ("trailer", trailer, "totals, ctx")):
            if not (function is None or callable(function)):
                raise DefinitionError(f"{option} must be a function, not {function!r}. Write lambda {takes}: ...")
        if sums and trailer is None:
            raise DefinitionError("sums are for a trailer. Add trailer=lambda totals, ctx: ...")
        self.path, self.encoding = path, encoding
        self.make_header, self.make_trailer = header, trailer
        self.sums = [sums] if isinstance(sums, str) else list(sums)
        try:
            self._bom = "".encode(encoding)
        except LookupError:
            raise DefinitionError(f"There is no encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'utf-16'.") from None

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        given: Any = resolve(self.path, ctx)
        path = partition_path(given, ctx.partition_name)
        if path.suffix in (".gz", ".zip", ".bz2", ".xz", ".zst"):
            raise StepError(f"{type(self).__name__} does not compress, so it cannot write {path}. Use a later step.")
        self._ctx, self._totals = ctx, Totals.zero(self.sums)
        if checkpoint and checkpoint["size"]:
            self._resume_totals(checkpoint)
        self._file, self._output = StagedFile(path, ctx), OutputPath(given, ctx)
        self._output.check()
        self._file.open(checkpoint)

    def write(self, items: Sequence[Any]) -> None:
        data = self._records(items)
        if self.make_trailer is not None:
            self._totals += self._totals_of(items)
        self._file.append(data if self._file.size else self._head() + data)

    def checkpoint(self) -> dict[str, object]:
        stored = self._file.checkpoint()
        if self.make_header is not None:
            stored["has_header"] = True
        if self.make_trailer is not None:
            stored["totals"] = self._totals.dump()
        return stored

    def rewind(self, checkpoint: Mapping[str, Any]) -> None:
        self._file.rewind(checkpoint["size"], checkpoint["crc"])
        if self.make_trailer is not None:
            self._totals = Totals.load(checkpoint["totals"])

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        # No checkpoint includes these bytes, so an owner that goes on after a crash adds them once again.
        self._file.append((b"" if self._file.size else self._head()) + self._tail(self._totals))
        self._output.reserve()
        self._file.publish()

    def files_written(self) -> dict[str, str]:
        fingerprint = fingerprints.of_path(path := str(self._file.path))
        return {path: fingerprint} if fingerprint else {}

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def _records(self, items: Sequence[Any]) -> bytes:
        """The items as records, with their line ends."""
        raise NotImplementedError

    def _own_record(self, given: object) -> bytes:
        """What a header or trailer function has returned, as a record."""
        raise NotImplementedError

    def _head(self) -> bytes:
        """All that precedes the first item."""
        return self._bom + (b"" if self.make_header is None else self._framing("header", self.make_header(self._ctx)))

    def _tail(self, totals: Totals) -> bytes:
        """All that follows the last item."""
        return b"" if self.make_trailer is None else self._framing("trailer", self.make_trailer(totals, self._ctx))

    def _encode(self, text: str) -> bytes:
        return text.encode(self.encoding).removeprefix(self._bom)

    def _framing(self, which: str, given: object) -> bytes:
        try:
            if given is None:
                raise ValueError("its function returned None")
            return self._own_record(given)
        except (ValueError, UnfitValue) as error:
            # This is no item's fault, so it must not be skipped.
            raise StepError(
                f"The {which} of step {self._ctx.step_name!r} cannot be written: {str(error).rstrip('.')}."
            ) from None

    def _totals_of(self, items: Sequence[Any]) -> Totals:
        sums = {}
        records = as_mappings(items) if self.sums else ()
        for name in self.sums:
            numbers = []
            for index, record in enumerate(records):
                if name not in record:
                    raise StepError(
                        f"sums names {name!r}, but an item has only {', '.join(record)}. Correct the name, or give "
                        "such items that field with the value None."
                    )
                try:
                    numbers.append(0 if record[name] in (None, "") else exact_number(record[name]))
                except ValueError as error:
                    raise UnfitValue(f"Cannot add up {name!r}: {error}.", index) from None
            sums[name] = exact_sum(numbers)
        return Totals(len(items), sums)

    def _resume_totals(self, checkpoint: Mapping[str, Any]) -> None:
        totals = Totals.load(checkpoint["totals"]) if "totals" in checkpoint else None
        if checkpoint.get("has_header", False) != (self.make_header is not None):
            began = "with a header" if self.make_header is None else "with no header"
        elif self.make_trailer is None:
            return
        elif totals is None or not totals.sums.keys() >= set(self.sums):
            began = "with no trailer" if totals is None else f"with sums={list(totals.sums)}"
        else:
            self._totals = Totals(totals.count, {name: totals.sums[name] for name in self.sums})
            return
        raise StepError(
            f"Step {self._ctx.step_name!r} began its file {began}. Restore that and restart. Or launch a new "
            "instance, which repeats all of the work done so far."
        )
