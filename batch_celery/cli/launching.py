"""`run` and `restart`."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click

from batch_celery.api.execution import Execution
from batch_celery.cli import documents, own_worker, views
from batch_celery.cli.following import Interrupt, follow, interruptible, is_orphan
from batch_celery.cli.output import line
from batch_celery.cli.own_worker import OwnWorker
from batch_celery.cli.session import Exit, Session, command, execution_argument
from batch_celery.errors import AlreadyRunning, InvalidParameters
from batch_celery.model.status import Status
from batch_celery.model.text import redact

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
@click.option("--new", is_flag=True, help="Make a new instance, even if these parameters have run before.")
def run_command(session: Session, job: str, words: Sequence[str], workers: int | None, detach: bool, new: bool) -> Exit:
    """Launch a job and follow it.

    The same parameters again restart an instance that failed or was stopped. KEY=VALUE gives text, which the job's
    parameter model converts; KEY:=JSON gives a number, a list or null.

    Exit codes: 0 completed, 1 failed, 2 usage, 3 stopped, 4 refused.
    """
    params = parse_params(words)
    _prepare(workers, detach)
    return _launch(session, job, partial(session.batch.launch, job, params, new=new), workers, detach)


@command("restart")
@execution_argument
@params_argument
@workers_option
@detach_option
def restart_command(
    session: Session, execution_id: int, words: Sequence[str], workers: int | None, detach: bool
) -> Exit:
    """Go on from a failed or stopped execution.

    KEY=VALUE changes a parameter that does not identify the instance. The exit codes are those of run.
    """
    params = parse_params(words)
    _prepare(workers, detach)
    earlier = session.batch.execution(execution_id)
    return _launch(session, earlier.job_name, partial(earlier.restart, params), workers, detach)


def parse_params(words: Sequence[str]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        name = key.removesuffix(":")
        if not equals or not name:
            raise InvalidParameters(
                f"{redact(word)!r:.200} is not a parameter. Write KEY=VALUE, and quote a value that has spaces."
            )
        if name in params:
            raise InvalidParameters(f"The parameter {name!r} is given twice. Keep one.")
        try:
            params[name] = value if name == key else json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InvalidParameters(f"The value of {name!r} is not JSON: {error}. For text, write {name}=...") from None
    return params


def _prepare(workers: int | None, detach: bool) -> None:
    if workers and detach:
        raise click.UsageError("--workers ends with the command, so it cannot go with --detach. Leave one out.")
    if workers:
        own_worker.use_database_mode()


def _launch(session: Session, job: str, launch: Callable[[], Execution], workers: int | None, detach: bool) -> Exit:
    with interruptible() as interrupt:
        if workers:
            own_worker.jobs_within(session, [job])
            execution = _run_on_own_worker(session, launch, workers, interrupt)
        else:
            execution = _announce(session, launch())
            if not detach:
                follow(session, execution, interrupt)
    document = documents.execution(session, execution)
    if not detach and not document["status"].is_running:
        session.out.result(document, ["", *views.execution(session, document)])
        return {Status.COMPLETED: Exit.OK, Status.STOPPED: Exit.STOPPED}.get(document["status"], Exit.FAILED)
    show, stop = (session.celery("batch", name, execution.id) for name in ("show", "stop"))
    fate = document["waiting_for"] if detach else [f"Execution {execution.id} carries on without this command."]
    for sentence in [*fate, f"To see it:  {show}", f"To stop it: {stop}"]:
        session.out.say(line(sentence))
    session.out.result(document, [])
    return Exit.OK if detach else Exit.INTERRUPTED


def _run_on_own_worker(
    session: Session, launch: Callable[[], Execution], slots: int, interrupt: Interrupt
) -> Execution:
    def work_on(execution: Execution) -> Execution:
        with OwnWorker(session, slots, [execution.job_name], execution.id) as worker:
            follow(session, execution, interrupt, worker)
        return execution

    try:
        execution = launch()
    except AlreadyRunning as refusal:
        orphan = None if refusal.execution_id is None else session.batch.execution(refusal.execution_id)
        if orphan is None or orphan.record.root_id is not None or not is_orphan(orphan, interrupt):
            raise
        session.out.say(f"Execution {orphan.id} is still marked as running, but no live worker has it. Starting one.")
        was_stopping = orphan.status is Status.STOPPING
        cut_off = {step.name for step in orphan.steps if step.started_at and step.status.is_running}
        error = work_on(orphan).error
        # The earlier command's end has only now been recorded, so the restart that this one asks for is still owed.
        owed = (was_stopping and orphan.status is Status.STOPPED) or (error and error.lost and error.step in cut_off)
        if interrupt.asked or not owed:
            return orphan
        session.out.say(f"Execution {orphan.id} was cut off, and has ended {orphan.status}.")
        execution = launch()
    return work_on(_announce(session, execution))


def _announce(session: Session, execution: Execution) -> Execution:
    verb = "Launched" if execution.record.number == 1 else "Restarted"
    session.out.say(line(f"{verb} {execution.job_name} as execution {execution.id}."))
    return execution
