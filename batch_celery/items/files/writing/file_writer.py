"""What all writers of files share: the staged file, its header and trailer, and the totals."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias, TypedDict

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.files.storage.settings import Storage
from batch_celery.items.files.writing.output_path import OutputPath
from batch_celery.items.files.writing.places import Ending, Staged
from batch_celery.items.files.writing.staged_file import digest
from batch_celery.items.files.writing.target import Target
from batch_celery.items.mappings import as_mappings
from batch_celery.items.sql.columns import UnfitValue
from batch_celery.items.totals import Totals, exact_number, exact_sum
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Writer

Header: TypeAlias = Callable[[StepContext], object]
Trailer: TypeAlias = Callable[[Totals, StepContext], object]

_RESTORE = "Restore that and restart. Or launch a new instance, which repeats all of the work done so far."


class FileOptions(TypedDict, total=False):
    trailer: Trailer | None
    """Gives the file's last record."""
    sums: Sequence[str]
    """The fields whose sums the trailer gets."""
    merge: bool
    """Whether a partitioned step publishes one file, and not one for each partition."""
    storage_options: Late[Mapping[str, object]] | None
    within: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    """These two are as for a reader."""


class FileWriter(Writer[Any]):
    """A subclass turns items into bytes. `header` gives the file's first record."""

    _file: Staged
    _fingerprint: str | None = None

    def __init__(
        self,
        path: Late[str | os.PathLike[str]],
        header: Header | None,
        encoding: str,
        *,
        trailer: Trailer | None = None,
        sums: Sequence[str] = (),
        merge: bool = False,
        storage_options: Late[Mapping[str, object]] | None = None,
        within: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    ) -> None:
        for option, function, takes in (("header", header, "ctx"), ("trailer", trailer, "totals, ctx")):
            if not (function is None or callable(function)):
                raise DefinitionError(f"{option} must be a function, not {function!r}. Write lambda {takes}: ...")
        if sums and trailer is None:
            raise DefinitionError("sums are for a trailer. Add trailer=lambda totals, ctx: ...")
        self.path, self.encoding = path, encoding
        self.merges, self.storage = merge, Storage(storage_options=storage_options, within=within)
        self.make_header, self.make_trailer = header, trailer
        self.sums = [sums] if isinstance(sums, str) else list(sums)
        try:
            self._bom = "".encode(encoding)
        except LookupError:
            raise DefinitionError(f"There is no encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'utf-16'.") from None

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        self._target = target = Target(self.path, self.storage, ctx)
        path = target.own_path(merges=self.merges)
        self._name, self._is_part = target.name(path), self.merges and ctx.partition_name is not None
        self._is_prepared = self._is_finished = False
        if path.suffix in (".gz", ".zip", ".bz2", ".xz", ".zst"):
            raise StepError(
                f"{type(self).__name__} does not compress whole files, so it cannot write {self._name}. Use a later "
                "step."
            )
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            raise StepError(
                f"{type(self).__name__} writes no workbook, so Excel could not open {self._name}. Write a .csv file, "
                "and convert it in a later step if you need a workbook."
            )
        self._ctx, self._totals = ctx, Totals.zero(self.sums)
        if checkpoint and checkpoint["size"]:
            self._check_merging(checkpoint.get("part_of"), self._name if self._is_part else None)
            self._resume_totals(checkpoint)
        self._output = OutputPath(target, ctx)
        if self._is_part:
            path = target.part_path(str(ctx.partition_name))
        else:
            if ctx.partition_name is not None and target.place.exists(target.parts_folder):
                self._check_merging(target.name(target.path), None)
            self._output.check()
        self._file = target.place.stage(path, ctx, is_part=self._is_part)
        self._file.open(checkpoint)

    def write(self, items: Sequence[Any]) -> None:
        data = self._records(items)
        if self.make_trailer is not None:
            self._totals += self._totals_of(items)
        self._file.append(data if self._file.size or self._is_part else self._head() + data)

    def checkpoint(self) -> dict[str, object]:
        stored = self._file.checkpoint()
        if self._is_part:
            stored["part_of"] = self._name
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

    def before_finish(self) -> None:
        if self._is_part:
            self._prepare(list)
            return
        self._file.flush()
        head = b"" if self._file.size else self._head()
        tail = self._tail(self._totals, lambda: chain(self._file.committed(), [head]))
        self._prepare(lambda: [head + tail])

    def finish(self) -> None:
        if not self._is_prepared:
            self.before_finish()
        if not self._is_part:
            self._output.reserve()
        self._file.publish()
        self._is_finished = True

    def merge_parts(self, ctx: StepContext, parts: Mapping[str, Any], merged: Any) -> dict[str, object]:
        self._target = target = Target(self.path, self.storage, ctx)
        self._is_finished = False
        mark = digest(json.dumps([[name, part and (part["size"], part["crc"])] for name, part in parts.items()]))
        # Another run may have replaced the file since. It is then merged again, for as long as the parts are there.
        if (merged or {}).get("parts") == mark and (
            not target.place.exists(target.parts_folder) or target.place.file(target.path).holds(merged["fingerprints"])
        ):
            return dict(merged)
        self.open(ctx, None)
        totals = Totals.zero(self.sums)
        for name, part in parts.items():
            self._check_merging(part and part.get("part_of"), self._name)
            if part["size"]:
                self._accept_part(name, part)
                self._resume_totals(part)
                totals += self._totals
        head = self._head()

        def body() -> Iterator[bytes]:
            yield head
            for name, part in parts.items():
                yield from target.read_part(name, part)

        tail = self._tail(totals, body)
        self._prepare(lambda: chain(body(), [tail]))
        self.finish()
        return {"parts": mark, "fingerprints": list(self.files_written().values())}

    def remove_parts(self) -> None:
        self._target.place.remove_folder(self._target.parts_folder)

    def files_written(self) -> dict[str, str]:
        if self._is_finished and not self._is_part:
            self._fingerprint = self._fingerprint or self._file.fingerprint()  # It takes a pass over the file.
        return {self._name: self._fingerprint} if self._fingerprint else {}

    def changed_file(self, ctx: StepContext, name: str, fingerprint: str) -> str | None:
        target = Target(self.path, self.storage, ctx)
        file = target.place.file(target.own_path(merges=self.merges))
        return file.changed_from(fingerprint) if file.name == name else None

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def _records(self, items: Sequence[Any]) -> bytes:
        """The items as records, with their line ends."""
        raise NotImplementedError

    def _own_record(self, given: object) -> bytes:
        """What a header or trailer function has returned, as a record."""
        raise NotImplementedError

    def _accept_part(self, name: str, part: Mapping[str, Any]) -> None:
        """Fail unless the records of this partition, whose checkpoint is `part`, fit the merged file."""
        if part.get("layout") != (layout := self.checkpoint().get("layout")):
            raise StepError(
                f"Partition {name!r} wrote its part of {self._name} as {part.get('layout')}, and the writer now has "
                f"{layout}. {_RESTORE}"
            )

    def _prepare(self, ending: Ending) -> None:
        self._file.prepare(ending)
        self._is_prepared = True

    def _check_merging(self, before: str | None, now: str | None) -> None:
        """Each is the name of the merged file, or None without `merge`."""
        if before != now:
            began = "without merge=True" if before is None else f"with merge=True, for {before}"
            remedy = "The path of a merged file must be the same in every partition. " if before and now else ""
            raise StepError(f"Step {self._ctx.step_name!r} began its output {began}. {remedy}{_RESTORE}")

    def _head(self) -> bytes:
        """All that precedes the first item."""
        return self._bom + (b"" if self.make_header is None else self._framing("header", self.make_header(self._ctx)))

    def _tail(self, totals: Totals, body: Ending) -> bytes:
        """All that follows the last item. `body` reads back all that precedes it."""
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
