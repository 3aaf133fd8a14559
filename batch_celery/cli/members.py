"""What operators do to the members of a pipeline: `suspend`, `resume`, `cancel`, `rerun`, `ignore` and `set-state`."""

from collections.abc import Callable
from datetime import datetime

import click

from batch_celery.cli import documents, views
from batch_celery.cli.session import Session, command, execution_argument, reason_option
from batch_celery.errors import InvalidAction
from batch_celery.model.status import Status
from batch_celery.pipelines import PipelineExecution

member_argument = click.argument("member")
member_or_all = click.argument("member", default="", required=False)
alone_option = click.option("--alone", is_flag=True, help="Leave its descendants as they are.")


def _time(ctx: click.Context, option: click.Parameter, value: str | None) -> datetime | None:
    try:
        return None if value is None else datetime.fromisoformat(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a time. Write it like 2026-03-02T06:30.") from None


@command("suspend")
@execution_argument
@member_or_all
@alone_option
@reason_option
def suspend_command(session: Session, execution_id: int, member: str, alone: bool) -> None:
    """Hold back a pipeline, or one of its members."""
    _act(session, execution_id, lambda run: run.suspend(member, recursive=not alone))


@command("resume")
@execution_argument
@member_or_all
@click.option("--at", callback=_time, metavar="TIME", help="Not before this time, by default in the app's zone.")
@reason_option
def resume_command(session: Session, execution_id: int, member: str, at: datetime | None) -> None:
    """Let a suspended pipeline or member go on."""
    if at is not None and at.tzinfo is None:
        at = at.replace(tzinfo=session.batch.settings.timezone)
    _act(session, execution_id, lambda run: run.resume(member, at=at))


@command("cancel")
@execution_argument
@member_argument
@reason_option
def cancel_command(session: Session, execution_id: int, member: str) -> None:
    """Give up a member of a pipeline for good."""
    if not member.strip():
        # An unset shell variable must not cancel everything.
        raise click.UsageError("MEMBER is empty. To cancel the whole pipeline, give its name.")
    _act(session, execution_id, lambda run: run.cancel(member))


@command("rerun")
@execution_argument
@member_or_all
@click.option("--recursive", is_flag=True, help="Also the failed children of a job.")
@click.option(
    "--downstream", is_flag=True, help="From its start, even if it has completed, with all that depends on it."
)
@reason_option
def rerun_command(session: Session, execution_id: int, member: str, recursive: bool, downstream: bool) -> None:
    """Run members of a pipeline again: the failed ones, or one with its dependents."""
    _act(session, execution_id, lambda run: run.rerun(member, recursive=recursive, downstream=downstream))


@command("ignore")
@execution_argument
@member_argument
@click.argument("dependency")
@alone_option
@reason_option
def ignore_command(session: Session, execution_id: int, member: str, dependency: str, alone: bool) -> None:
    """Free a member of one dependency."""
    _act(session, execution_id, lambda run: run.ignore(member, dependency, recursive=not alone))


@command("set-state")
@execution_argument
@member_argument
@click.argument("state")
@reason_option
def set_state_command(session: Session, execution_id: int, member: str, state: str) -> None:
    """Go on as if a member had ended in this state."""
    _act(session, execution_id, lambda run: run.set_state(member, state))


def _act(session: Session, execution_id: int, action: Callable[[PipelineExecution], PipelineExecution]) -> None:
    found = session.batch.execution(execution_id)
    if (run := PipelineExecution.of(found)) is None:
        raise InvalidAction(
            f"Execution {execution_id} is of the job {found.job_name!r}, which is not a pipeline. Give the ID of the "
            "pipeline's execution, and then the member's name."
        )
    latest = action(run)
    document = documents.execution(session, latest)
    news = [] if latest.id == execution_id else [f"The pipeline goes on as execution {latest.id}."]
    if news and latest.record.status is Status.STOPPED:
        news.append(f"That is stopped. Start it with `batch restart {latest.id}`.")
    session.out.result(document, [*news, *views.execution(session, document)])
