"""Recognises binary formats that are often given as text, so that the error names the format and not an encoding."""

import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress

from batch_celery.errors import InputError
from batch_celery.items.files.storage.base import OpenFile

_EXPORT = "Save the sheet as CSV, and give that file"
_UNPACK = "Unpack it, and give what it holds"
_KINDS = [
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", "Give it a name that ends in .zip"),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an Excel workbook (xls) or another Office file", _EXPORT),
    (rb"BZh[1-9](1AY&SY|\x17rE8P)", "compressed with bzip2 (bz2)", "Give it a name that ends in .bz2"),
    (rb"\xfd7zXZ\x00", "compressed with xz", "Give it a name that ends in .xz"),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard (zst)", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    (rb"\x1f\x8b\x08", "compressed with gzip", "Give it a name that ends in .gz"),
    (rb"(?s).{257}ustar(\x00|  \x00)", "a tar archive", _UNPACK),
    (rb"PAR1\x15", "a Parquet file", "Read it with ParquetReader"),
    (rb"%PDF-\d", "a PDF document", "Ask for an export as CSV"),
]
_WORKBOOKS = {"xl/": "an Excel workbook (xlsx)", "content.xml": "an OpenDocument file, such as a workbook (ods)"}

SIGNATURE_SIZE = 512


def check_is_text(file: OpenFile, start: bytes, *, is_unpacked: bool = False) -> None:
    """Fail if `start`, the first bytes of the file or of what it unpacks to, is the signature of another format."""
    for signature, kind, advice in _KINDS:
        if re.match(signature, start):
            if is_unpacked:
                raise InputError(f"What {file.name} holds is {kind}, not text. {_UNPACK}.")
            with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
                if workbook := workbook_kind(archive.namelist()):
                    kind, advice = workbook, "Read it with ExcelReader" if "xlsx" in workbook else _EXPORT
            raise InputError(f"{file.name} is {kind}, not text. {advice}.")


def workbook_kind(members: Sequence[str]) -> str | None:
    """What a zip with these members is, if it is a workbook."""
    return next((kind for part, kind in _WORKBOOKS.items() if any(name.startswith(part) for name in members)), None)
