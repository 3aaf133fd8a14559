"""Writing to a terminal, a log or a program. Whatever came from a user or a file is written as plain text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, tzinfo
from typing import Any, TextIO

import click
import pydantic_core
from pydantic import SecretBytes, SecretStr
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from batch_celery.model import times
from batch_celery.model.text import HIDDEN

# Control characters but the newline, those that reorder or break a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    "COMPLETED": "green",
    "ACTIVE": "green",
    "STARTING": "cyan",
    "STARTED": "cyan",
    "STOPPING": "yellow",
    "STOPPED": "yellow",
    "DRAINING": "yellow",
    "DISCONNECTED": "yellow",
    "STALLED": "yellow",
    "RUNNING": "cyan",
    "CANCELLED": "yellow",
    "BLOCKED": "red",
    "ERROR": "red",
    "FAILED": "red",
    "UNREACHABLE": "red",
}
_LOG_WIDTH = 100_000


class Output:
    """With `as_json`, standard output gets one JSON document, and all else goes to standard error."""

    def __init__(self, *, as_json: bool, no_color: bool) -> None:
        self.as_json, self._stdout = as_json, sys.stdout
        self._errors = _console(sys.stderr, no_color)
        self.console = self._errors if as_json else _console(sys.stdout, no_color)

    def say(self, message: str | Text = "", style: str = "") -> None:
        self.console.print(message if isinstance(message, Text) else text(message, style), soft_wrap=True)

    def result(self, document: object, parts: Iterable[str | RenderableType]) -> None:
        """Write `document` for a program, or `parts` for a person."""
        if self.as_json:
            self._dump(document)
            return
        for part in parts:
            if isinstance(part, str | Text):
                self.say(part)
            else:
                for row in self.console.render_lines(part, pad=False):
                    drawn = Text.assemble(*((piece.text, piece.style or "") for piece in row))
                    drawn.rstrip()
                    self.say(drawn)

    def error(self, kind: str, message: str, **facts: object) -> None:
        if self.as_json:
            self._dump({"error": {"type": kind, "message": message, **facts}})
        self._errors.print(Text.assemble(("Error: ", "bold red"), text(message)), soft_wrap=True)

    def _dump(self, document: object) -> None:
        print(json.dumps(document, indent=2, default=_plain), file=self._stdout, flush=True)


def text(value: object, style: str = "") -> Text:
    return Text(_UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(value)), style)


def line(value: object, style: str = "") -> Text:
    """Like `text`, but on one line, so that a value cannot look like a separate row or log entry."""
    return text(str(value).replace("\n", r"\n"), style)


def status(name: str, exit_code: str | None = None) -> Text:
    """A status, with the exit code if that adds anything."""
    shown = line(name, _COLOURS.get(name, ""))
    if exit_code in (None, name, "EXECUTING"):
        return shown
    return line(exit_code, "yellow") if str(exit_code).startswith(name) else shown + line(f" ({exit_code})")


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """A heading that starts with `>` is aligned to the right. None is an empty cell."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        result.add_column(heading.lstrip(">"), justify="right" if heading[:1] == ">" else "left", overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes else f"{seconds:.1f} s"


def moment(when: datetime | None) -> str:
    """A time in the zone of the running command's app."""
    return "" if when is None else times.show(when, _zone())


def time_of_day() -> str:
    return f"{datetime.now(_zone()):%H:%M:%S %Z}"


def _zone() -> tzinfo:
    zone: tzinfo = click.get_current_context().obj.app.timezone
    return zone


def _cell(value: Any) -> RenderableType:
    if isinstance(value, int):
        return Text(f"{value:,}")
    return value if hasattr(value, "__rich_console__") else line("" if value is None else value)


def _console(file: TextIO, no_color: bool) -> Console:
    if hasattr(file, "reconfigure"):
        file.reconfigure(errors="backslashreplace")
    width = None if file.isatty() else _LOG_WIDTH
    return Console(file=file, width=width, force_terminal=file.isatty(), no_color=no_color, markup=False, emoji=False)


def _plain(value: object) -> object:
    if isinstance(value, SecretStr | SecretBytes):
        return HIDDEN
    return pydantic_core.to_jsonable_python(value, bytes_mode="hex")
