"""Job parameters for a CSV file whose path and format are known only at launch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self, Unpack

import pydantic

from batch_celery.errors import DefinitionError
from batch_celery.items.files.csv.reader import CsvReader
from batch_celery.items.files.file_source import MAX_RECORD_SIZE
from batch_celery.items.files.rows import RowType
from batch_celery.items.files.storage.settings import Paths, StorageOptions
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late
from batch_celery.model.params import NotIdentifying


def existing_file(path: Path) -> Path:
    # Workers run in another folder, and two spellings of one file must be one instance.
    path = path.expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}. Check the path")
    return path


ExistingFile = Annotated[Path, pydantic.AfterValidator(existing_file)]
"""A parameter that must name a file at launch. It is made absolute, and its links are resolved."""


class CsvOptions(pydantic.BaseModel):
    """The options of `CsvReader`, as a base class for a job's parameters.

    None of them identifies the instance. So a failed load can be restarted with the option that its error asked for.
    """

    encoding: Annotated[str, NotIdentifying] = "utf-8"
    delimiter: Annotated[str | None, NotIdentifying] = None
    """Also takes "tab", which is easier to type in a shell."""
    quotechar: Annotated[str, NotIdentifying] = '"'
    escapechar: Annotated[str | None, NotIdentifying] = None
    null: Annotated[str | None, NotIdentifying] = None
    skip_spaces: Annotated[bool | None, NotIdentifying] = None
    trim: Annotated[bool | None, NotIdentifying] = None
    header_line: Annotated[int | None, NotIdentifying] = None
    columns: Annotated[str | None, NotIdentifying] = None
    """The names, separated by commas."""
    footer: Annotated[int | None, NotIdentifying] = None
    allow_subtotals: Annotated[bool, NotIdentifying] = False
    drop_records: Annotated[bool, NotIdentifying] = False
    ignore_extra: Annotated[bool, NotIdentifying] = False
    date_format: Annotated[str | None, NotIdentifying] = None
    decimal: Annotated[str | None, NotIdentifying] = None
    max_record_size: Annotated[int, NotIdentifying] = MAX_RECORD_SIZE

    @classmethod
    def from_params(cls, params: Mapping[str, object]) -> CsvOptions:
        """Pick the options out of `ctx.params`. One that is missing gets its default."""
        options = cls.options_class()
        return options.model_validate({name: params[name] for name in options.model_fields if name in params})

    @staticmethod
    def options_class() -> type[CsvOptions]:
        """The class that has the options alone, without the other parameters of a job."""
        return CsvOptions

    def reader_for(
        self, ctx: StepContext, path: Late[Paths], row: RowType | None = None, **storage: Unpack[StorageOptions]
    ) -> CsvReader:
        """The reader that suits the file. `UploadOptions` looks at the file to choose it."""
        return self.make_reader(path, row, **storage)

    def make_reader(
        self, path: Late[Paths], row: RowType | None = None, **storage: Unpack[StorageOptions]
    ) -> CsvReader:
        options = self.model_dump(include=set(CsvOptions.model_fields))
        options["delimiter"] = "\t" if self.delimiter in (r"\t", "tab") else self.delimiter
        options["columns"] = [name.strip() for name in self.columns.split(",")] if self.columns else None
        return CsvReader(path, row, **options, **storage)

    @pydantic.model_validator(mode="after")
    def _check_reader_options(self) -> Self:
        """Refuse at launch what `CsvReader` would refuse on a worker."""
        try:
            self.make_reader("")
        except DefinitionError as error:
            raise ValueError(str(error)) from None
        return self
