"""The skipped items that a search finds, as files. They are sent in parts, as fast as the browser takes them."""

import asyncio
import codecs
import csv
import io
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from tornado import iostream, web

from batch_celery.api.skips import prepare_export
from batch_celery.errors import BatchError, InvalidAction
from batch_celery.flower.guards import http_status
from batch_celery.flower.pages.skips import SkipsPage
from batch_celery.flower.theme import record_of
from batch_celery.items.files.export.exporting import ExportFormat, reason
from batch_celery.model.formulas import is_formula
from batch_celery.model.results import SkippedItem
from batch_celery.model.text import redact
from batch_celery.queries.skip_search import SkipSearch

# A large workbook takes longer than a page may, and must not use up the pages' threads.
_exporter = ThreadPoolExecutor(1, "batch-export")

_ROWS = 500
_BYTES = 256 * 1024
_HEADINGS = ("step", "partition", "while", "file", "line", "position", "error_type", "error", "record", "item")
_OPTIONS = {"step": "the Step filter", "source": "the File filter", "verbatim": "`celery batch skips --verbatim`"}
_CELL_STARTS = re.compile(r'[;\t\r\n]"*(?=[^;\t\r\n])')
"""Where a spreadsheet that expects another separator than the comma would begin a cell."""
_WORKBOOK = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


class _Download(SkipsPage):
    _has_begun = False

    def name_file(self, name: str, media_type: str) -> None:
        self.set_header("Content-Type", media_type)
        self.set_header("Content-Disposition", f'attachment; filename="{name}"')

    async def send(self, data: bytes) -> None:
        self._has_begun = True
        self.write(data)
        try:
            await self.flush()
        except iostream.StreamClosedError:  # The download was cancelled.
            raise web.Finish from None

    def refuse(self, status: int, message: str) -> None:
        if self._has_begun:  # Cut off, a download shows as failed. Finished, it would pass for the whole file.
            self.request.connection.close()
        else:
            super().refuse(status, message)

    def find(self, execution_id: str, given: dict[str, Any]) -> tuple[SkipSearch, list[list[int]]]:
        """The ids of the matches, in pages."""
        search = self.search(execution_id, given)
        with self.batch.repository.read() as connection:
            ids = search.ids(connection)
        return search, [ids[first : first + _ROWS] for first in range(0, len(ids), _ROWS)]

    def read(self, search: SkipSearch, ids: Sequence[int]) -> list[SkippedItem]:
        with self.batch.repository.read() as connection:
            if len(found := search.items(connection, ids)) < len(ids):
                raise InvalidAction("Some of these items have been deleted meanwhile. Download them again.")
        return list(found.values())


class Report(_Download):
    """Every match with its place and its error, to be read in a spreadsheet."""

    async def get(self, execution_id: str) -> None:
        search, pages = await self.in_thread(self.find, execution_id, self.filters())
        self.name_file(f"skipped-{search.record.id}-report.csv", "text/csv; charset=utf-8")
        await self.send(codecs.BOM_UTF8 + _as_csv([_HEADINGS]))
        for ids in pages:
            await self.send(await self.in_thread(self._part, search, ids))

    def _part(self, search: SkipSearch, ids: Sequence[int]) -> bytes:
        rows = [
            (s.step, s.partition, s.phase, s.source, s.line, s.position, s.error_type, reason(s), record_of(s), s.item)
            for s in self.read(search, ids)
        ]
        return _as_csv([[_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows])


class Records(_Download):
    """The file of `celery batch skips --export`, to be mended and loaded."""

    async def get(self, execution_id: str, kind: ExportFormat) -> None:
        with tempfile.TemporaryFile() as file:
            try:
                suffix = await asyncio.wrap_future(
                    _exporter.submit(self._export, execution_id, self.filters(), kind, file)
                )
            except BatchError as error:
                self.refuse(http_status(error), str(error))
                return
            self.name_file(f"skipped-{execution_id}.{suffix}", _WORKBOOK if kind == "xlsx" else "text/plain")
            self.set_header("Content-Length", file.tell())
            file.seek(0)
            while data := file.read(_BYTES):
                await self.send(data)

    def _export(self, execution_id: str, given: dict[str, Any], kind: ExportFormat, file: IO[bytes]) -> str:
        """Return the suffix that suits the file."""
        search, pages = self.find(execution_id, given)
        skips = [skip for ids in pages for skip in self.read(search, ids)]
        if (refusal := self.why_no_actions) and any(record_of(skip) != skip.record for skip in skips):
            raise InvalidAction(
                f"Some of these records hold a secret, so only someone who may act can download them. {refusal[1]} "
                "Narrow the search, or download the report."
            )
        execution = self.batch.execution(search.record.id)
        (records, left_out), write = prepare_export(execution, skips, kind, False, _OPTIONS.__getitem__)
        if left_out and kind == "text":  # A workbook names them on a sheet of its own.
            raise InvalidAction(
                f"{len(left_out):,} of these {len(skips):,} items are not stored as whole records of a file, so the "
                "download would lack them. Narrow the search, or download the report."
            )
        write(file)
        return "xlsx" if kind == "xlsx" else _suffix(records[0])


def _suffix(skip: SkippedItem) -> str:
    """That of the original if it is a known one. A name from outside must not choose what opens the download."""
    parts = (skip.source or "").lower().split(".")[1:]
    known = (part for part in reversed(parts) if part in ("csv", "tsv", "jsonl", "ndjson", "xml"))
    return next(known, "csv" if "xlsx" in parts else "txt")


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    cell = _CELL_STARTS.sub(lambda found: found[0] + "'" * _starts_formula(found), redact(cell))
    return f"'{cell}" if is_formula(cell) else cell


def _starts_formula(start: re.Match[str]) -> bool:
    rest = start.string[start.end() : start.end() + 100]
    return is_formula(re.split(r"[;\t\r\n]", rest, maxsplit=1)[0]) is not None


def _as_csv(rows: Sequence[Sequence[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(rows)
    return buffer.getvalue().encode()
