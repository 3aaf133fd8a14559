"""`skips`: the items that were left out, as a list or as a file to mend and load again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO

import click
from rich.text import Text

from batch_celery.api.skips import chosen_skips, format_for, prepare_export
from batch_celery.cli.output import line, plural
from batch_celery.cli.session import Exit, Session, command, execution_argument
from batch_celery.errors import InvalidAction
from batch_celery.items.files.export.exporting import reason, where
from batch_celery.model.results import SkippedItem
from batch_celery.model.text import redact, redact_record, storable

_SHOWN_CHARACTERS = 300


@command("skips")
@execution_argument
@click.option("--step", help="Only this step's.")
@click.option("--source", metavar="FILE", help="Only those from this file.")
@click.option(
    "--export",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the header and the skipped records to a new file, to be mended and loaded. FILE.xlsx is a workbook.",
)
@click.option(
    "--verbatim", is_flag=True, help="Export records as they are stored, even if a spreadsheet would run one."
)
def skips_command(
    session: Session, execution_id: int, step: str | None, source: str | None, export: Path | None, verbatim: bool
) -> Exit:
    """List skipped items with file, line and reason."""
    execution = session.batch.execution(execution_id)
    skips = chosen_skips(execution, step, source)
    if export is None:
        session.out.result([asdict(skip) for skip in skips], _listing(skips))
        return Exit.OK
    format = format_for(export)
    (records, left_out), write = prepare_export(execution, skips, format, verbatim, "--{}".format)
    _create(export, write)
    parts = [line(f"Wrote {plural(len(records), 'record')} to {export}{', in UTF-8' * (format == 'text')}.")]
    why = "its whole record is not stored" + " or does not fit a sheet" * (format == "xlsx")
    parts += [line(f"Left out, since {why}: {where(skip)}", "yellow") for skip in left_out]
    session.out.result({"path": export, "records": len(records), "left_out": list(map(asdict, left_out))}, parts)
    return Exit.FAILED if left_out else Exit.OK


def _listing(skips: Sequence[SkippedItem]) -> Iterator[Text]:
    for skip in skips:
        yield Text.assemble(
            line(redact(where(skip)), "bold"),
            line(f" ({skip.step}, {skip.phase}) ", "dim"),
            line(f"{skip.error_type}: {reason(skip)}"),
        )
        if (shown := redact_record(skip.record, skip.header) if skip.record else skip.item) is not None:
            yield line("    " + storable(shown, _SHOWN_CHARACTERS), "cyan")
    yield line(f"{plural(len(skips), 'item')} skipped.")


def _create(path: Path, write: Callable[[IO[bytes]], None]) -> None:
    try:
        with path.open("xb") as file:
            try:
                write(file)
                file.flush()
            except BaseException:
                path.unlink()
                raise
    except FileExistsError:
        raise InvalidAction(f"{path} already exists, and may hold your mending. Name another file.") from None
    except OSError as error:
        raise InvalidAction(f"{path} cannot be written: {error.strerror}. Name another file.") from None
