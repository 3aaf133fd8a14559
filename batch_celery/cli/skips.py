"""`skips`: the items that were left out, as a list or as a file to mend and load again."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.text import Text

from batch_celery.cli.output import line, plural
from batch_celery.cli.session import Exit, Session, command, execution_argument
from batch_celery.errors import InvalidAction, NotFound
from batch_celery.items.files.checks.left_out import END_MARK
from batch_celery.items.files.spans import Span, spans_of_file
from batch_celery.model import limits
from batch_celery.model.formulas import formula_in
from batch_celery.model.results import SkippedItem
from batch_celery.model.text import storable, suggest
from batch_celery.queries import step_files

_SHOWN_CHARACTERS = 300


@command("skips")
@execution_argument
@click.option("--step", help="Only this step's.")
@click.option("--source", type=click.Path(path_type=Path), metavar="FILE", help="Only those from this file.")
@click.option(
    "--export",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the header and the skipped records to a new file, to be mended and loaded.",
)
@click.option(
    "--verbatim", is_flag=True, help="Export records as they are stored, even if a spreadsheet would run one."
)
def skips_command(
    session: Session, execution_id: int, step: str | None, source: Path | None, export: Path | None, verbatim: bool
) -> Exit:
    """List skipped items with file, line and reason."""
    execution = session.batch.execution(execution_id)
    if step is not None and step not in (steps := execution.graph["steps"]):
        raise NotFound(f"Job {execution.job_name!r} has no step {step!r}.{suggest(step, steps)}")
    skips = sorted(execution.skips(step), key=_place)
    if source is not None:
        sources = {skip.source for skip in skips if skip.source}
        same = {each for each in sources if Path(each).resolve() == source.resolve()}
        if not same:
            raise NotFound(f"Nothing was skipped in {source}. The files with skips: {', '.join(sources) or 'none'}.")
        skips = [skip for skip in skips if skip.source in same]
    if export is None:
        session.out.result([asdict(skip) for skip in skips], _listing(skips))
        return Exit.OK
    whole, others = [skip for skip in skips if _is_whole(skip)], [skip for skip in skips if not _is_whole(skip)]
    if not verbatim:
        _check_contents(whole)
    _export(whole, export, _spans(session, execution_id, whole))
    parts = [line(f"Wrote {plural(len(whole), 'record')} to {export}, in UTF-8.")]
    parts += [line(f"Left out, since its whole record is not stored: {_where(skip)}", "yellow") for skip in others]
    session.out.result({"path": export, "records": len(whole), "left_out": [asdict(skip) for skip in others]}, parts)
    return Exit.FAILED if others else Exit.OK


def _place(skip: SkippedItem) -> tuple[str, str, int, str, int]:
    return skip.step, skip.source or "", skip.line or 0, skip.partition or "", skip.position


def _where(skip: SkippedItem) -> str:
    if skip.source is not None:
        return skip.source if skip.line is None else f"{skip.source}:{skip.line}"
    return f"item {skip.position}" + ("" if skip.partition is None else f" of partition {skip.partition}")


def _listing(skips: Sequence[SkippedItem]) -> Iterator[Text]:
    for skip in skips:
        # A reader's message starts with the place as well.
        reason = skip.error.removeprefix(f"{skip.source}, line {skip.line}").lstrip(":, ")
        yield Text.assemble(
            line(_where(skip), "bold"),
            line(f" ({skip.step}, {skip.phase}) ", "dim"),
            line(f"{skip.error_type}: {reason}"),
        )
        if (shown := skip.record or skip.item) is not None:
            yield line("    " + storable(shown, _SHOWN_CHARACTERS), "cyan")
    yield line(f"{plural(len(skips), 'item')} skipped.")


def _is_whole(skip: SkippedItem) -> bool:
    return skip.record is not None and max(len(skip.record), len(skip.header or "")) <= limits.RECORD_CHARACTERS


def _check_contents(skips: Sequence[SkippedItem]) -> None:
    """Refuse records that are unsafe to export.

    A formula cannot be escaped with an apostrophe, because the apostrophe would then be loaded as part of the value.
    """
    for skip in skips:
        for part, text in (("header", skip.header or ""), ("record", skip.record or "")):
            if (formula := formula_in(text, skip.header)) is not None:
                raise InvalidAction(
                    f"The {part} of {_where(skip)} has {formula!r:.80}, which a spreadsheet would run as a formula. "
                    "Export with --verbatim, and mend the file in a text editor."
                )
            if "\\x00" in text:
                raise InvalidAction(
                    f"The {part} of {_where(skip)} has \\x00, which is how a NUL byte is stored. "
                    "Export with --verbatim, and check that value before you load the file."
                )


def _spans(session: Session, execution_id: int, skips: Sequence[SkippedItem]) -> list[Span]:
    """The parts in which the first skip's file was read."""
    if not skips:
        return []
    with session.batch.repository.read() as connection:
        stored = step_files.file_spans(connection, execution_id, skips[0].step)
    return spans_of_file(stored, skips[0].source)


def _export(skips: Sequence[SkippedItem], path: Path, spans: Sequence[Span]) -> None:
    if not skips:
        raise InvalidAction("No record of a file was skipped and stored whole, so there is nothing to export.")
    # Two steps may have skipped the same record, and two headers may order the columns differently.
    if len(steps := sorted({skip.step for skip in skips})) > 1:
        raise InvalidAction(f"Several steps skipped records: {', '.join(steps)}. Export one at a time, with --step.")
    if len(headers := {skip.header: str(skip.source) for skip in skips}) > 1:
        raise InvalidAction(
            f"These files have different headers: {', '.join(headers.values())}. Export one at a time, with --source."
        )
    lines = [*filter(None, headers), *(skip.record for skip in skips)]
    # Pad the top and add a footer as in the original, so that the job's `header_line` and `footer` also fit this file.
    if spans and (header := skips[0].header):
        lines[:0] = [""] * (min(span.line for span in spans) - 1 - len(f"{header}\n".encode().splitlines()))
    if any(span.footer for span in spans):
        lines.append(END_MARK)
    # Without a byte order mark, Excel reads the file in the local code page.
    needs_bom = any(headers) and not all(str(each).isascii() for each in lines)
    try:
        with path.open("x", encoding="utf-8-sig" if needs_bom else "utf-8", newline="") as file:
            try:
                file.writelines(f"{each}\n" for each in lines)
                file.flush()
            except BaseException:
                path.unlink()
                raise
    except FileExistsError:
        raise InvalidAction(f"{path} already exists, and may hold your mending. Name another file.") from None
    except OSError as error:
        raise InvalidAction(f"{path} cannot be written: {error.strerror}. Name another file.") from None
