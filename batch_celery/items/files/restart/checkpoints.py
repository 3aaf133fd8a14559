"""Refits a text reader's checkpoints on a restart: moves them to where their rows are in a changed file."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from batch_celery.errors import InputError
from batch_celery.items.files.digests import Digest
from batch_celery.items.files.file_source import FileSource
from batch_celery.items.files.restart.mending import SpanProgress, fit, refuse_change
from batch_celery.items.files.restart.rereading import check_formats, check_markers, readers_by_framing
from batch_celery.items.files.restart.searching import Search
from batch_celery.items.files.spans import (
    START_OVER,
    Span,
    check_framing,
    framing,
    from_checkpoint,
    header_digest,
    load_span,
    to_checkpoint,
)
from batch_celery.model.item_protocols import StoredPartition


def refit_partitions(reader: FileSource, partitions: Sequence[StoredPartition]) -> dict[str, object]:
    """New checkpoints for the partitions of one file that have rows left. Empty if nothing has changed."""
    path = load_span(partitions[0].values["file_span"]).path
    spans, positions = [], []
    for _, values, checkpoint, _ in partitions:
        spans.append(span := from_checkpoint(checkpoint)[0] if checkpoint else load_span(values["file_span"]))
        positions.append(checkpoint["at"][1:] if checkpoint else span.position)
    if partitions[0].values.get("first_of") == len(partitions):
        path = reader.files.follow([spans[0]._replace(path=path)])[0].path

    unfinished = [span for span, each in zip(spans, partitions, strict=True) if not each.is_completed]
    if _needs_refit(reader, path, spans) or _is_rendered_otherwise(reader, path, unfinished):
        progress = zip(spans, positions, partitions, strict=True)
        parts = _refit(reader, path, [_part(span, at[0], is_finished=each.is_completed) for span, at, each in progress])
        return {
            each.name: to_checkpoint([part.span], [0, *part.span.position])
            for each, part in zip(partitions, parts, strict=True)
            if not part.is_finished
        }
    if all(span.has_formats(reader.formats) for span in spans):
        return {}
    # Check all partitions here in one pass. Otherwise each would have to read the whole file.
    check_formats(reader, [span._replace(path=path, end=at[0]) for span, at in zip(spans, positions, strict=True)])
    return {
        each.name: to_checkpoint([span.with_formats(reader.formats)], [0, *at])
        for each, span, at in zip(partitions, spans, positions, strict=True)
        if not each.is_completed
    }


def refit_files(
    reader: FileSource, spans: list[Span], at: Sequence[int], *, is_completed: bool = False
) -> dict[str, Any] | None:
    """A new checkpoint for a reader of whole files. None if it had completed and still has nothing to read."""
    index, offset, _ = at
    spans, position, has_rows_left = list(spans), list(at), not is_completed
    # The files after the current one in the loop that have committed rows. Opening a file does not count.
    later_rows = [spans[index].path] if offset > spans[index].start else []
    for number in reversed(range(len(spans))):
        span = spans[number]
        unfinished = [] if is_completed or number < index else [span]
        if _needs_refit(reader, span.path, [span]) or _is_rendered_otherwise(reader, span.path, unfinished):
            reached = span.end if number < index else offset if number == index else span.start
            (part,) = _refit(reader, span.path, [_part(span, reached, is_finished=is_completed or number < index)])
            spans[number] = part.span
            if not part.is_finished and number < index and later_rows:
                line = reader.source_line(span.path, part.span.position[1])
                raise InputError(
                    f"{span.path} has changed: it has new rows from line {line} on, and this job "
                    f"has already committed rows of {later_rows[0]}, which comes after it. Move the new rows to the "
                    f"end of {spans[-1].path} and restart. Or {START_OVER}."
                )
            has_rows_left |= not part.is_finished
            if number == index or (number < index and not part.is_finished):
                position = [number, *part.span.position]
        if number < index and span.digest != "":
            later_rows.insert(0, span.path)
    return to_checkpoint(spans, position) if has_rows_left else None


def _needs_refit(reader: FileSource, path: str, spans: Sequence[Span]) -> bool:
    """Whether the file has changed, or the reader has gained an option that may move the ends of records."""
    if not (source := reader.files.named(path)).exists():
        return False  # The reader reports a missing file. A finished one may have been archived.
    if not source.holds({span.fingerprint for span in spans}):
        return True
    if not reader.with_fewer_markers():
        return False
    with closing(reader.open_text(path)) as file:
        now = framing(file, reader.layout(file))
    return any(span.framing != now for span in spans)


def _is_rendered_otherwise(reader: FileSource, path: str, spans: Sequence[Span]) -> bool:
    """Whether the same bytes now give another text, as they can after an upgrade. That is handled like a mend."""
    if not ((before := {span.rendering for span in spans} - {None}) and reader.files.named(path).exists()):
        return False
    with closing(reader.open_text(path)) as file:
        return before != {file.rendering_digest()}


def _part(span: Span, reached: int, *, is_finished: bool) -> SpanProgress:
    if span.digest is None and reached > span.start:
        raise InputError(
            f"{span.path} has changed since version 0.1.0 began to read it, or the reader's options have. That version "
            "kept no digest of the rows that it committed, so they cannot be found again. Put the earlier file back, "
            f"keep the earlier options, and restart. Or {START_OVER}."
        )
    digest = Digest(span.digest)
    return SpanProgress(span, digest, is_finished, unread=max(0, span.end - span.start - digest.whole.size))


def _refit(reader: FileSource, path: str, parts: list[SpanProgress]) -> list[SpanProgress]:
    with closing(reader.open_text(path)) as file:
        (whole,) = reader.scan_file(file, 1)
        file.expect(whole.fingerprint)
        layout = reader.layout(file)
        header = header_digest(file, layout)
        earlier = readers_by_framing(reader, file)
        earlier.pop(whole.framing, None)
    for span in (part.span for part in parts if part.digest.prefixes):
        if span.framing not in earlier:
            check_framing(span._replace(path=path), whole.framing, span.footer)
        if span.header != header:
            refuse_change(path, f"its header, above line {layout.source_line(whole.line)}")
    with closing(Search(whole, layout, reader.open_text, reader.max_record_size)) as search:
        fitted = fit(parts, whole, search)
    fitted = [part._replace(span=part.span._replace(path=path, digest=part.digest.dump())) for part in fitted]
    committed = [part.span._replace(end=part.span.position[0]) for part in fitted if part.digest.prefixes]
    check_markers(reader, committed, earlier)
    check_formats(reader, committed, layout.guesses)
    now = whole._replace(header=header, guesses=layout.guesses)
    return [part._replace(span=_in_place_of(now, part.span)) for part in fitted]


def _in_place_of(whole: Span, span: Span) -> Span:
    return whole._replace(start=span.start, line=span.line, end=span.end, digest=span.digest)
