"""Turns the bytes of an XML file into UTF-8. Expat knows only a few encodings itself."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator

from batch_celery.errors import InputError
from batch_celery.items.files.file_kinds import check_is_text
from batch_celery.items.files.storage.base import OpenFile
from batch_celery.items.files.storage.unpacking import compression_of, unpacked

_READ_SIZE = 1 << 16
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    b"<\0": "utf-16-le",
    b"\0<": "utf-16-be",
}
_DECLARATION = re.compile(rb"""<\?xml[^>]*?\sencoding\s*=\s*["']([\w.:-]+)["']""")


def utf8_blocks(source: OpenFile, encoding: str | None) -> Iterator[bytes]:
    """The text, with every line end as a line feed. Without `encoding`, it is what the file declares, or else UTF-8."""
    path, stream = source.name, unpacked(source)
    data = stream.read(_READ_SIZE)
    check_is_text(source, data, is_unpacked=compression_of(source) is not None)
    encoding = encoding or _declared(data)
    line = 1
    try:
        "".encode(encoding)  # Refuses codecs that are not for text.
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        while True:
            text = decoder.decode(data, final=not data)
            line += text.count("\n")
            yield text.encode()
            if not data:
                return
            data = stream.read(_READ_SIZE)
    except LookupError:
        raise InputError(f"{path} declares the unknown encoding {encoding!r}. Set encoding to the right one.") from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise InputError(
            f"{path}, line {line}: the bytes are not {encoding} text. Unless the file is cut off, set encoding to the "
            "one it was saved in, such as encoding='cp1252' or encoding='utf-8'."
        ) from None


def _declared(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    return match[1].decode() if (match := _DECLARATION.match(start)) else "utf-8"
