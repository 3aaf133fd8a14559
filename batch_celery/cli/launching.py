"""`run` and `restart`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import click

from batch_celery.api.execution import Execution
from batch_celery.cli import documents, own_worker, views
from batch_celery.cli.following import Interrupt, follow, interruptible, is_orphan
from batch_celery.cli.output import line
from batch_celery.cli.own_worker import OwnWorker
from batch_celery.cli.session import Exit, Session, command, execution_argument, reason_option
from batch_celery.errors import AlreadyRunning
from batch_celery.model.param_words import parse_params
from batch_celery.model.status import Status
from batch_celery.pipelines import MemberState, PipelineExecution

params_argument = click.argument("words", metavar="[KEY=VALUE]...", nargs=-1)
workers_option = click.option(
    "--workers", type=click.IntRange(1, 1024), metavar="N", help="Start a worker with N slots for this run."
)
detach_option = click.option("--detach", is_flag=True, help="Only launch, and leave the job to the workers.")


@command("run")
@click.argument("job")
@params_argument
@workers_option
@detach_option
@click.option("--new", is_flag=True, help="Do all of the work again as a new instance, if these parameters have run.")
@reason_option
def run_command(session: Session, job: str, words: Sequence[str], workers: int | None, detach: bool, new: bool) -> Exit:
    """Launch a job and follow it.

    The same parameters again restart an instance that failed or was stopped. KEY=VALUE gives text, which the job's
    parameter model converts; KEY:=JSON gives a number, a list or null.

    Exit codes: 0 completed, 1 failed, 2 usage, 3 stopped, 4 refused.
    """
    params = parse_params(words)
    _prepare(workers, detach)
    return _launch(session, job, lambda _: session.batch.launch(job, params, new=new), workers, detach)


@command("restart")
@execution_argument
@params_argument
@workers_option
@detach_option
@click.option(
    "--accept-changed-files",
    is_flag=True,
    help="Go on although a file has changed since a completed step read it. Its new content is not read.",
)
@reason_option
def restart_command(
    session: Session,
    execution_id: int,
    words: Sequence[str],
    workers: int | None,
    detach: bool,
    accept_changed_files: bool,
) -> Exit:
    """Go on from a failed or stopped execution.

    KEY=VALUE changes a parameter that does not identify the instance. The exit codes are those of run.
    """
    params = parse_params(words)
    _prepare(workers, detach)
    earlier = session.batch.execution(execution_id)

    def restart(adopted_id: int | None) -> Execution:
        latest = earlier if adopted_id is None else session.batch.execution(adopted_id)
        return latest.restart(params, accept_changed_files=accept_changed_files)

    return _launch(session, earlier.job_name, restart, workers, detach)


def _prepare(workers: int | None, detach: bool) -> None:
    if workers and detach:
        raise click.UsageError("--workers ends with the command, so it cannot go with --detach. Leave one out.")
    if workers:
        own_worker.use_database_mode()


def _launch(
    session: Session, job: str, launch: Callable[[int | None], Execution], workers: int | None, detach: bool
) -> Exit:
    """Launch, follow and report.

    If this command first had to finish an orphaned execution, `launch` is called again with that execution's id.
    """
    if workers:
        own_worker.check(session, [job])
        session.batch.launcher.starts_own_worker = True
    with interruptible() as interrupt:
        try:
            execution = launch(None)
        except AlreadyRunning as refusal:
            if not workers:
                raise
            if (code := _adopt(session, refusal, workers, interrupt)) is not None:
                return code
            execution = launch(refusal.execution_id)
        verb = "Launched" if execution.record.number == 1 else "Restarted"
        session.out.say(line(f"{verb} {job} as execution {execution.id}."))
        if detach:
            return _report(session, execution, detached=True)
        with OwnWorker(session, workers, [job], execution.id) if workers else nullcontext() as worker:
            follow(session, execution, interrupt, worker)
            return _report(session, execution)


def _adopt(session: Session, refusal: AlreadyRunning, slots: int, interrupt: Interrupt) -> Exit | None:
    """Finish an execution whose command was killed. None means that the launch should be tried again."""
    execution = None if refusal.execution_id is None else session.batch.execution(refusal.execution_id)
    if execution is None or execution.record.root_id is not None:
        raise refusal
    if not is_orphan(execution, interrupt):
        if execution.status.is_running:
            raise refusal
        return None
    session.out.say(
        f"Execution {execution.id} is still marked as running, but no live worker has it. "
        "Going on with it, under the parameters of its launch."
    )
    was_stopping = execution.status is Status.STOPPING
    cut_off = _started_steps(execution)
    with OwnWorker(session, slots, [execution.job_name], execution.id) as worker:
        follow(session, execution, interrupt, worker)
        status = execution.status
        was_lost = any((error := each.error) and error.lost and error.step in steps for each, steps in cut_off.items())
        # The worker may only have recorded that the earlier command was stopped or killed. Then the user's restart has
        # yet to happen.
        must_restart = (was_stopping and status is Status.STOPPED) or (was_lost and status is Status.FAILED)
        if interrupt.asked or not must_restart:
            return _report(session, execution)
    session.out.say(f"Execution {execution.id} was cut off, and has ended {status}.")
    return None


def _started_steps(execution: Execution) -> dict[Execution, set[str]]:
    """The steps that have started and not ended, in an execution and in those of a pipeline's members."""
    pipeline = PipelineExecution.of(execution)
    running = [] if pipeline is None else [each for each in pipeline.members if each.state is MemberState.RUNNING]
    jobs = [
        execution.batch.execution(each.execution_id) for each in running if each.kind == "job" and each.execution_id
    ]
    return {
        each: {step.name for step in each.steps if step.started_at and step.status.is_running}
        for each in (execution, *jobs)
    }


def _report(session: Session, execution: Execution, *, detached: bool = False) -> Exit:
    document = documents.execution(session, execution)
    if not detached and not document["status"].is_running:
        session.out.result(document, ["", *views.execution(session, document)])
        return {Status.COMPLETED: Exit.OK, Status.STOPPED: Exit.STOPPED}.get(document["status"], Exit.FAILED)
    show, stop = (session.celery("batch", name, execution.id) for name in ("show", "stop"))
    remarks = document["waiting_for"] if detached else [f"Execution {execution.id} carries on without this command."]
    for sentence in [*remarks, f"To see it:  {show}", f"To stop it: {stop}"]:
        session.out.say(line(sentence))
    session.out.result(document, [])
    return Exit.OK if detached else Exit.INTERRUPTED
