"""`schedules`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime

import click
from rich.console import RenderableType

from batch_celery.api.schedule import DEFAULT_NAME
from batch_celery.batch import Batch
from batch_celery.cli.output import plural, status, table, text
from batch_celery.cli.session import Session, command, reason_option
from batch_celery.schedules import DueRun, ScheduleReport, Schedules
from batch_celery.schedules.store.runs import RUNNING, UNFINISHED

name_option = click.option("--name", help="Which of the job's schedules.")


def schedules_of(session: Session) -> Schedules:
    return Batch.of(session.batch.app).schedules


def due_time(due: datetime | None) -> str:
    """A due time stays in its schedule's zone, where it has the date that the run's parameters have."""
    return "" if due is None else f"{due:%a %Y-%m-%d %H:%M:%S %Z}"


def run_line(run: DueRun) -> str:
    execution = f", execution {run.execution_id}" if run.execution_id else ""
    return f"{due_time(run.due)}: {run.status}{execution}. {run.note or ''}".rstrip()


@command("schedules")
@click.argument("job", required=False)
@click.option("--pause", metavar="JOB", help="Launch nothing until it is resumed.")
@click.option("--resume", metavar="JOB", help="Go on, and make up the times that were missed.")
@click.option("--skip-missed", is_flag=True, help="With --resume: leave the missed times out, as gaps.")
@click.option("--sync", metavar="JOB", help="Store this code's schedules, even if they are older, as for a rollback.")
@name_option
@reason_option
def schedules_command(
    session: Session,
    job: str | None,
    pause: str | None,
    resume: str | None,
    skip_missed: bool,
    sync: str | None,
    name: str | None,
) -> None:
    """Show, pause and resume schedules."""
    named = [each for each in (job, pause, resume, sync) if each is not None]
    if len(named) > 1:
        raise click.UsageError("Give only one of JOB, --pause JOB, --resume JOB and --sync JOB.")
    if skip_missed and resume is None:
        raise click.UsageError("--skip-missed goes with --resume JOB.")
    if name is not None and pause is None and resume is None:
        raise click.UsageError("--name goes with --pause JOB or --resume JOB.")
    schedules, said = schedules_of(session), []
    if pause is not None:
        schedules.pause(pause, name=name)
        only = () if name is None else ("--name", name)
        said = [f"Paused. To go on: {session.celery('batch', 'schedules', '--resume', pause, *only)}"]
    elif resume is not None:
        missed = sum(each.missed for each in schedules.report(resume) if name in (None, each.name))
        schedules.resume(resume, name=name, skip_missed=skip_missed)
        fate = "left out" if skip_missed else "made up now, in order"
        said = [f"Resumed. {plural(missed, 'missed run')} will be {fate}." if missed else "Resumed."]
    elif sync is not None:
        schedules.sync(sync)
        said = [f"The stored schedules of job {sync!r} are now those of this code."]
    found = session.read(lambda: schedules.report(named[0] if named else None))
    session.out.result([asdict(each) for each in found], [*said, *_view(session, found)])


def _view(session: Session, found: Sequence[ScheduleReport]) -> Iterator[str | RenderableType]:
    if not found:
        yield "There are no schedules. Declare one with job.schedule(), in a module of the app."
        return
    yield table(
        ["Job", "Name", "When", "Zone", "State", "Next", ">Missed", "Last", "Outcome", ">Gaps"],
        [
            [
                *(each.job_name, each.name, each.when, each.timezone, status(each.state)),
                *(due_time(each.next_due), each.missed or None),
                *((due_time(each.last.due), status(each.last.status)) if each.last else (None, None)),
                each.gap_count or None,
            ]
            for each in found
        ],
    )
    for each in found:
        label = each.job_name if each.name == DEFAULT_NAME else f"{each.job_name} ({each.name})"
        for sentence in each.waiting_for:
            yield text(f"{label}: {sentence.replace('celery -A APP', session.celery())}", "yellow")
        if each.last and (each.last.status in UNFINISHED or (each.last.status == RUNNING and each.missed)):
            yield f"{label}: For its last run, see: {session.celery('batch', 'show', each.last.execution_id)}"
        if each.gaps:
            latest = f", of which the latest {len(each.gaps)}" if each.gap_count > len(each.gaps) else ""
            yield f"{label} has {plural(each.gap_count, 'gap')}{latest}:"
            yield from (f"  {run_line(run)}" for run in each.gaps)
