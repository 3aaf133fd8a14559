"""Finds the workbook in a file, or says what the file is instead."""

from __future__ import annotations

import re
import shutil
import sqlite3
import tempfile
import zipfile
from contextlib import ExitStack, suppress
from typing import IO, cast

from batch_celery.errors import BatchError, InputError, StepError
from batch_celery.items.files.excel.sheets import SheetOptions
from batch_celery.items.files.storage.base import InputFile, OpenFile
from batch_celery.items.files.storage.unpacking import check_unpacked_size, compression_of, unpacked

NEEDS_OPENPYXL = "Workbooks need openpyxl. Install batch-celery[excel]."

_SAVE = "Open it in a spreadsheet program, and save it as an Excel workbook (xlsx)"
_OFFICE_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
_OTHER_PACKAGES = {
    "xl/workbook.bin": "a binary Excel workbook (xlsb)",
    "content.xml": "an OpenDocument file, such as a workbook (ods)",
    "Index/Document.iwa": "a file of Apple's Numbers",
    "word/document.xml": "a Word document",
}


def is_for_excel(file: InputFile) -> bool:
    """Whether the file is named as a workbook, or else is one or holds one."""
    if re.search(r"\.(xls[xmb]?|csv|tsv|txt)$", file.name, re.IGNORECASE):
        return ".xls" in file.name[-5:].lower()
    with file.open() as source:
        return _is_package(source) or unpacked(source).read(4) == b"PK\x03\x04"


def render(source: OpenFile, out: IO[bytes], options: SheetOptions) -> str:
    """Write the rendering of a sheet, and return the sheet's name."""
    try:
        from batch_celery.items.files.excel import workbook
    except ModuleNotFoundError as error:
        raise StepError(NEEDS_OPENPYXL) from error
    with ExitStack() as stack:
        file = cast(IO[bytes], source)
        if compression_of(source) and not _is_package(source):
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(unpacked(source), file)
        _check_kind(source, file)
        try:
            return workbook.render(source.name, file, options, out)
        except sqlite3.OperationalError as error:
            raise OSError(error) from error
        except Exception as error:  # What openpyxl raises for a damaged part can be of almost any class.
            if isinstance(error, BatchError) or (isinstance(error, OSError) and error.errno):
                raise
            raise InputError(f"{source.name} is a damaged workbook ({error!s:.200}). {_SAVE}.") from error


def _is_package(source: OpenFile) -> bool:
    """Whether the file itself is a zip in the manner of Office, and not one that someone has packed."""
    if source.file.member is None and source.read_at(0, 2) == b"PK":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(source) as archive:
            return not {"[Content_Types].xml", *_OTHER_PACKAGES}.isdisjoint(archive.namelist())
    return False


def _check_kind(source: OpenFile, file: IO[bytes]) -> None:
    file.seek(0)
    if not (start := file.read(1024)).startswith(b"PK\x03\x04"):
        raise InputError(f"{source.name} is {_other_kind(source.name, start, file)}.")
    try:
        with zipfile.ZipFile(file) as archive:
            parts = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{source.name} is not a whole workbook. It may be cut off. Fetch it again.") from error
    names = {part.filename for part in parts}
    for name in names & _OTHER_PACKAGES.keys():
        raise InputError(f"{source.name} is {_OTHER_PACKAGES[name]}, not xlsx. {_SAVE}.")
    if "[Content_Types].xml" not in names:
        raise InputError(f"{source.name} is a zip archive, not a workbook. Give it a name that ends in .zip.")
    # zipfile never gives more of a part than its stated size, but bounds its memory only for these two methods.
    if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
        raise InputError(f"{source.name} is packed in a way that no spreadsheet program uses. {_SAVE}.")
    check_unpacked_size(source, sum(part.file_size for part in parts))


def _other_kind(name: str, start: bytes, file: IO[bytes]) -> str:
    if name.rpartition("/")[2].startswith("~$"):
        return "the lock file that Excel keeps beside an open workbook. Give the workbook, whose name lacks the ~$"
    if not start:
        return "empty. Check the export or upload that made it"
    if start.startswith(_OFFICE_FILE):
        if _holds(file, _ENCRYPTED):
            return "an encrypted workbook. Save a copy without a password or sensitivity label"
        return f"an Excel 97-2003 workbook (xls) or another old Office file, not xlsx. {_SAVE}"
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    if re.match(rb"(?s)mime-version:|(?=<).*<(!doctype html|html|table)\b", text) and b"<workbook" not in text:
        return f"a web page (HTML), not a workbook. {_SAVE}"
    if text.startswith(b"<"):
        return "XML, not an xlsx workbook. Read it with XmlReader or, if it is an Excel 2003 file, save it as xlsx"
    if text.startswith(b"%pdf-"):
        return "a PDF document, not a workbook. Ask for an export as xlsx or CSV"
    if not re.search(rb"[\x01-\x08\x0e-\x19]", text):
        return "text, such as CSV, not a workbook. Name it .csv and read it with CsvReader"
    return f"not an Excel workbook. {_SAVE}"


def _holds(file: IO[bytes], text: bytes) -> bool:
    # The names in an Office file's directory never straddle a multiple of 128 bytes.
    file.seek(0)
    return any(text in block for block in iter(lambda: file.read(1 << 20), b""))
