"""`history`."""

from dataclasses import asdict

import click

from batch_celery.cli.output import moment, table
from batch_celery.cli.session import Session, command
from batch_celery.queries import history_entries
from batch_celery.queries.history_entries import HistoryEntry


@command("history")
@click.argument("which", metavar="ID|JOB")
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    default=50,
    show_default=True,
    metavar="N",
    help="For a job: the latest N.",
)
def history_command(session: Session, which: str, limit: int) -> None:
    """Say who launched, stopped or changed a run, or any run of a job."""

    def read() -> list[HistoryEntry]:
        if which.isascii() and which.isdecimal() and len(which) < 20:
            return session.batch.execution(int(which)).history
        session.check_history_of(which)
        return history_entries.of_job(session.batch.repository, which, limit)

    entries = session.read(read)
    rows = (
        [moment(each.at), each.execution_id and str(each.execution_id), _what(each), each.by, each.reason]
        for each in entries
    )
    shown = table(["Time", ">Execution", "Action", "By", "Reason"], rows) if entries else "Nothing is recorded."
    session.out.result([asdict(each) for each in entries], [shown])


def _what(entry: HistoryEntry) -> str:
    return f"{entry.action} {entry.detail}" if entry.detail else entry.action
