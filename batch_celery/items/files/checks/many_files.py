"""Checks that `header_line` fits each of a reader's files. In a file without the title, it would drop records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing

from batch_celery.errors import InputError
from batch_celery.items.files.layouts import Layout, TableLayout
from batch_celery.items.files.spans import Span
from batch_celery.items.files.text_files import TextFile


def check_alike(
    spans: Sequence[Span], open_text: Callable[[str], TextFile], layout_of: Callable[[TextFile], Layout]
) -> None:
    """Fail if a line that `header_line` skips as a title is the header of another file."""
    first_lines = {span.path: span.line for span in reversed(spans)}
    if len(first_lines) < 2 or max(first_lines.values()) <= 2:
        return
    headers: dict[str, str] = {}
    titles: dict[str, list[str]] = {}
    for path in sorted(first_lines):
        with closing(open_text(path)) as file:
            if isinstance(layout := layout_of(file), TableLayout) and layout.header and layout.line > 2:
                headers[path] = layout.header
                titles[path] = [line.rstrip("\r\n") for line in file.head()[1][: layout.line - 2]]
    known = set(headers.values())
    for path, lines in titles.items():
        for number, line in enumerate(lines, 1):
            if line in known and line != headers[path]:
                raise InputError(
                    f"{path}, line {number}: this is the header, so header_line would leave out the records below "
                    "it. Make the files begin alike, or read them in separate steps."
                )
