"""Exports the skipped records of an execution."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

from batch_celery.errors import NotFound
from batch_celery.items.files.export.exporting import Export, ExportFormat, from_source, sort_skips
from batch_celery.model.results import SkipExport, SkippedItem
from batch_celery.model.text import suggest
from batch_celery.queries import step_files

if TYPE_CHECKING:
    from batch_celery.api.execution import Execution

_KEYWORDS = {"step": "step=", "source": "source=", "verbatim": "verbatim=True"}


def chosen_skips(execution: Execution, step: str | None, source: str | os.PathLike[str] | None) -> list[SkippedItem]:
    """The skips of one step or file, or all of them, in the order of their lines."""
    if step is not None and step not in (steps := execution.graph["steps"]):
        raise NotFound(f"Job {execution.job_name!r} has no step {step!r}.{suggest(step, steps)}")
    skips = sort_skips(execution.skips(step))
    return skips if source is None else from_source(skips, source)


def prepare_export(
    execution: Execution,
    skips: list[SkippedItem],
    format: ExportFormat,
    verbatim: bool,
    option: Callable[[str], str] = _KEYWORDS.__getitem__,
) -> tuple[SkipExport, Callable[[IO[bytes]], None]]:
    """See `Export.prepare`."""

    def spans_of(step: str) -> list[Any]:
        with execution.batch.repository.read() as connection:
            return step_files.file_spans(connection, execution.id, step)

    return Export(spans_of, format, verbatim, option).prepare(skips)


def format_for(name: object) -> ExportFormat:
    return "xlsx" if str(name).lower().endswith(".xlsx") else "text"
