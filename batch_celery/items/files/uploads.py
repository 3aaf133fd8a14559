"""Job parameters for a file that a customer sends, which may be CSV or a workbook."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Unpack

import pydantic

from batch_celery.items.files.csv.params import CsvOptions, existing_file
from batch_celery.items.files.csv.reader import CsvReader
from batch_celery.items.files.excel.opening import is_for_excel
from batch_celery.items.files.excel.reader import ExcelReader
from batch_celery.items.files.excel.sheets import HiddenRows, MergedCells
from batch_celery.items.files.rows import RowType
from batch_celery.items.files.storage.finding import InputFiles
from batch_celery.items.files.storage.settings import Paths, Storage, StorageOptions
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late
from batch_celery.model.params import NotIdentifying
from batch_celery.model.paths import is_url, url_problem

_ONLY_FOR_TEXT = {"encoding", "delimiter", "quotechar", "escapechar", "skip_spaces"}


def _file_or_url(given: Path | str) -> Path | str:
    if not (isinstance(given, str) and is_url(given)):
        return existing_file(Path(given))
    if problem := url_problem(given):
        raise ValueError(f"it {problem}")
    return given


FileOrUrl = Annotated[Path | str, pydantic.AfterValidator(_file_or_url)]
"""A parameter that is a URL, or else an `ExistingFile`."""


class UploadOptions(CsvOptions):
    """The options of `CsvReader` and of `ExcelReader`, as a base class for a job's parameters."""

    sheet: Annotated[str | None, NotIdentifying] = None
    hidden_rows: Annotated[HiddenRows | None, NotIdentifying] = None
    merged_cells: Annotated[MergedCells | None, NotIdentifying] = None

    @staticmethod
    def options_class() -> type[CsvOptions]:
        return UploadOptions

    def reader_for(
        self, ctx: StepContext, path: Late[Paths], row: RowType | None = None, **storage: Unpack[StorageOptions]
    ) -> CsvReader:
        """An `ExcelReader` if the first file is a workbook, and else a `CsvReader`. Each gets its own options."""
        reader = self.make_reader(path, row, **storage)
        if not any(map(is_for_excel, InputFiles(path, Storage(**storage), ctx).existing()[:1])):
            return reader
        options = self.model_dump(include=UploadOptions.model_fields.keys() - _ONLY_FOR_TEXT - {"columns"})
        return ExcelReader(path, row, columns=reader.options.columns, **options, **storage)
