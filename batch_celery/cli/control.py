"""`stop`, `abandon`, `purge` and `migrate`."""

import re

import click

from batch_celery.cli import documents
from batch_celery.cli.output import plural
from batch_celery.cli.session import Session, command, execution_argument, reason_option

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_MAX_AGE = 36_500 * _UNITS["d"]


@command("stop")
@execution_argument
@click.option("--wait", is_flag=True, help="Return only when it has ended.")
@reason_option
def stop_command(session: Session, execution_id: int, wait: bool) -> None:
    """Stop an execution at its next commit."""
    execution = session.batch.execution(execution_id).stop()
    if wait:
        for sentence in documents.waiting_for(session, execution):
            session.out.say(sentence, "yellow")
        execution.wait()
    document = documents.execution(session, execution)
    state = "will stop at its next commit" if document["status"].is_running else f"has ended {document['status']}"
    session.out.result(document, [f"Execution {execution_id} {state}.", *document["waiting_for"]])


@command("abandon")
@execution_argument
@reason_option
def abandon_command(session: Session, execution_id: int) -> None:
    """Give up a failed or stopped execution for good."""
    document = documents.execution(session, session.batch.execution(execution_id).abandon())
    again = "Its parameters now run only with --new, which repeats all of the work that it has done."
    session.out.result(document, [f"Execution {execution_id} is ABANDONED. {again}"])


def _age(ctx: click.Context, option: click.Parameter, value: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", value.strip())
    if found is None or (age := float(found[1]) * _UNITS[found[2]]) > _MAX_AGE:
        raise click.BadParameter(f"{value!r} is not an age. Give up to 100 years in s, m, h, d or w, such as 30d.")
    return age


@command("purge")
@click.option("--older-than", required=True, callback=_age, metavar="AGE", help="Such as 30d or 12h.")
@click.option("--job", help="Only this job's executions.")
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
def purge_command(session: Session, older_than: float, job: str | None, dry_run: bool) -> None:
    """Delete old history that can never run again."""
    session.check_history_of(job)
    count = session.batch.purge(older_than, job=job, dry_run=dry_run)
    sentence = f"{'Would delete' if dry_run else 'Deleted'} {plural(count, 'execution')}."
    session.out.result({"executions": count, "dry_run": dry_run}, [sentence])


@command("migrate")
def migrate_command(session: Session) -> None:
    """Create or upgrade the batch tables."""
    before, database = session.batch.migrate(), str(session.batch.repository.main)
    sentence = f"The tables in {database} are up to date." if before else f"Created the tables in {database}."
    session.out.result({"database": database, "previous_revision": before}, [sentence])
