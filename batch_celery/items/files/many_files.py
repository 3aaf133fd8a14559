"""Checks that `footer` and `header_line` fit each of a reader's files. In one that lacks them, they drop records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing

from batch_celery.errors import InputError
from batch_celery.items.files.layouts import Layout
from batch_celery.items.files.spans import Span
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.files.totals import TableLayout, stands_out


def check_alike(spans: Sequence[Span], encoding: str, layout_of: Callable[[TextFile], Layout]) -> None:
    """Fail if what is left out of some files is a record in others."""
    ends = {span.path: span.end for span in spans}
    first_lines = {span.path: span.line for span in reversed(spans)}
    if len(ends) < 2 or not (spans[0].footer or max(first_lines.values()) > 2):
        return
    headers: dict[str, str] = {}
    titles: dict[str, list[str]] = {}
    footers: dict[bool | None, str] = {}
    for path, end in ends.items():
        with closing(TextFile(path, encoding)) as file:
            if isinstance(layout := layout_of(file), TableLayout):
                footers.setdefault(stands_out(layout, end), path)
                if layout.header and layout.line > 2:
                    headers[path] = layout.header
                    titles[path] = [line.rstrip("\r\n") for line in file.head()[1][: layout.line - 2]]
    if True in footers and False in footers:
        raise InputError(
            f"{footers[True]} ends with a footer, but {footers[False]} ends with a record, which footer would leave "
            "out. Make the files end alike, or read them in separate steps."
        )
    known = set(headers.values())
    for path, lines in titles.items():
        for number, line in enumerate(lines, 1):
            if line in known and line != headers[path]:
                raise InputError(
                    f"{path}, line {number}: this is the header, so header_line would leave out the records below "
                    "it. Make the files begin alike, or read them in separate steps."
                )
