"""`backfill`."""

import sys
import time
from dataclasses import asdict
from functools import partial

import click

from batch_celery.cli import documents
from batch_celery.cli.following import Interrupt, interruptible
from batch_celery.cli.output import plural, status, table
from batch_celery.cli.schedules import due_time, name_option, run_line, schedules_of
from batch_celery.cli.session import Exit, Session, command, reason_option
from batch_celery.errors import RepositoryUnavailable
from batch_celery.model.results import message_of
from batch_celery.model.status import Status
from batch_celery.schedules import Backfill, BackfillProgress
from batch_celery.schedules.control import TooManyRuns
from batch_celery.schedules.store.runs import RUNNING

_EXITS = {Status.FAILED: Exit.FAILED, Status.STOPPED: Exit.STOPPED}
_QUIET = 2.0
"""After how many seconds without progress the command says what the backfill waits for."""


@command("backfill")
@click.argument("job", required=False)
@click.option("--from", "since", metavar="DATE", help="The first day, or a time.")
@click.option("--to", "until", metavar="DATE", help="The last day, or a time.")
@click.option("--parallel", type=click.IntRange(min=1), default=1, metavar="N", help="Runs at once. Default: 1.")
@click.option("--again", is_flag=True, help="Run completed ones too, as new instances.")
@name_option
@click.option("--detach", is_flag=True, help="Return at once.")
@click.option("--yes", is_flag=True, help="Do not ask about a large range.")
@click.option("--list", "lists", is_flag=True, help="List the backfills.")
@click.option("--follow", type=click.IntRange(1, 2**62), metavar="ID", help="Show a backfill's progress.")
@click.option("--stop", type=click.IntRange(1, 2**62), metavar="ID", help="Have a backfill launch nothing more.")
@reason_option
def backfill_command(
    session: Session,
    job: str | None,
    since: str | None,
    until: str | None,
    parallel: int,
    again: bool,
    name: str | None,
    detach: bool,
    yes: bool,
    lists: bool,
    follow: int | None,
    stop: int | None,
) -> Exit | None:
    """Run a schedule's past due times."""
    begins = since is not None or until is not None or again or parallel > 1
    if [begins, lists, follow is not None, stop is not None].count(True) != 1:
        raise click.UsageError("Give JOB with --from and --to, or one of --list, --follow ID and --stop ID.")
    schedules = schedules_of(session)
    if lists:
        _list(session, session.read(lambda: [each.progress for each in schedules.backfills(job)]))
        return None
    if stop is not None:
        progress = Backfill(session.batch, stop).stop().progress
        going_on = f" It still has {plural(progress.running, 'run')} going on." if progress.running else ""
        session.out.result(asdict(progress), [f"Backfill {stop} launches nothing more.{going_on}"])
        return None
    if follow is not None:
        return _follow(session, Backfill(session.batch, follow))
    if job is None or since is None or until is None:
        raise click.UsageError("Give JOB, --from and --to.")
    begin = partial(schedules.backfill, job, since, until, name=name, parallel=parallel, again=again)
    try:
        backfill = begin()
    except TooManyRuns as refusal:
        question = f"That is {refusal.count:,} runs of {job!r}. Go on?"
        if not (yes or (sys.stdin.isatty() and click.confirm(question, err=True))):
            raise
        backfill = begin(max_runs=refusal.count)
    if not detach:
        return _follow(session, backfill)
    progress, hint = backfill.progress, session.celery("batch", "backfill", "--follow", backfill.id)
    session.out.result(asdict(progress), [_heading(progress), f"To follow it: {hint}"])
    return None


def _heading(progress: BackfillProgress) -> str:
    pace = "in order" if progress.parallel == 1 else f"{progress.parallel} at a time"
    return (
        f"Backfill {progress.id} of job {progress.job_name!r}: {plural(progress.total, 'due time')} from "
        f"{due_time(progress.since)} to {due_time(progress.until)}, {pace}."
    )


def _list(session: Session, found: list[BackfillProgress]) -> None:
    rows = [
        [
            *(str(each.id), each.job_name, due_time(each.since), due_time(each.until), status(each.status)),
            *(each.total, each.completed, each.running, each.failed),
        ]
        for each in found
    ]
    view = table([">ID", "Job", "From", "To", "Status", ">Total", ">Completed", ">Running", ">Failed"], rows)
    session.out.result([asdict(each) for each in found], [view if found else "There are no backfills."])


def _follow(session: Session, backfill: Backfill) -> Exit | None:
    with interruptible() as interrupt:
        progress = backfill.progress
        session.out.say(_heading(progress))
        progress = _watch(session, backfill, interrupt) or progress
    said = [
        f"Backfill {backfill.id} is {progress.status}: {progress.completed:,} of {progress.total:,} completed"
        + (f", {progress.passed_over:,} of them before this backfill." if progress.passed_over else ".")
    ]
    if progress.status.is_running:
        said.append(f"It goes on. To stop it: {session.celery('batch', 'backfill', '--stop', backfill.id)}")
    elif progress.status is not Status.COMPLETED:
        if failed := next((run for run in backfill.runs if run.status == Status.FAILED), None):
            said.append(f"To see why the first one failed: {session.celery('batch', 'show', failed.execution_id)}")
        how = "without --again" if progress.again else "once more"
        said.append(f"To restart what failed and run the rest, backfill the range {how}.")
        if progress.again and (left := progress.total - progress.completed - progress.failed) > 0:
            said[-1] = (
                "To restart what failed, backfill the range without --again. Then use --again for the "
                f"{plural(left, 'due time')} after the last one above."
            )
    session.out.result(asdict(progress) | {"runs": [asdict(run) for run in backfill.runs]}, said)
    return Exit.INTERRUPTED if progress.status.is_running else _EXITS.get(progress.status)


def _watch(session: Session, backfill: Backfill, interrupt: Interrupt) -> BackfillProgress | None:
    """Print each run as it ends, until the backfill ends or the user interrupts."""
    ended: dict[float, str] = {}
    said: set[str] = set()
    last, explain_at = None, 0.0
    while not interrupt.asked:
        began, sentences = time.monotonic(), []
        try:
            if (progress := backfill.progress) != last:
                for run in backfill.runs:
                    if run.status != RUNNING and ended.get(run.due.timestamp()) != run.status:
                        ended[run.due.timestamp()] = run.status
                        style = "" if run.status == Status.COMPLETED else "red"
                        session.out.say(f"[{len(ended)}/{progress.total}] {run_line(run)}", style)
                last, explain_at = progress, began + _QUIET
            if not progress.status.is_running:
                break
            if began >= explain_at:
                sentences, explain_at = documents.with_app_name(session, backfill.waiting_for), began + _QUIET
        except RepositoryUnavailable as error:
            sentences = [f"{message_of(error)} Still trying."]
        for sentence in sentences:
            # Digits are left out, so that a changed count of seconds is not a new reason.
            if (key := "".join(each for each in sentence if not each.isdigit())) not in said:
                said.add(key)
                session.out.say(sentence, "yellow")
        time.sleep(min(max(0.2, 10 * (time.monotonic() - began)), 2.0))
    return last
