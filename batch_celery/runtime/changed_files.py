"""Refuses a restart if a completed step's input file has changed, or if another run has replaced its output.

The process that asks for a restart may not see the files, so the check runs on the worker, before the next step.
"""

import os
from contextlib import suppress

from batch_celery.engine.repository import Repository
from batch_celery.engine.units import RUN, Unit
from batch_celery.errors import InputError, StorageUnavailable
from batch_celery.model import fingerprints
from batch_celery.model.graph import Graph
from batch_celery.model.params import Params
from batch_celery.model.position import Position
from batch_celery.model.status import Status
from batch_celery.queries import execution_records, step_files
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.step_files import FileRecord
from batch_celery.runtime import missing_outputs, remote_files
from batch_celery.runtime.extension_steps import ExtensionStep
from batch_celery.runtime.worker_context import WorkerContext


def check(worker: WorkerContext, record: ExecutionRecord, unit: Unit, params: Params) -> None:
    """Raise InputError if this restart does not repeat a step, although a file has changed since that step read it."""
    if record.number == 1 or unit.parent_id is not None or unit.stage != RUN or unit.kind == "listener":
        return
    repository, step = worker.repository, worker.jobs[unit.job_name].steps.get(unit.step_name)
    graph, root_id = execution_records.graph(repository, record), record.root_id or record.id
    with repository.read() as connection:
        position = step_files.position_of(connection, record.id)
        if (lane := position["lanes"].get(unit.lane)) is None or lane["handler"]:
            return
        if isinstance(step, ExtensionStep) and (others := step.completed_instances(unit.instance_id)) is not None:
            found = step_files.files_of_instances(connection, others)
        else:
            ran = step_files.steps_run_in(connection, unit.instance_id, record.id)
            found = step_files.files_of_steps(
                connection, unit.instance_id, _unchecked_steps(graph, position, ran, unit)
            )
        accepts = bool(found) and "accepts_changed_files" in step_files.position_of(connection, root_id)
    missing_outputs.mark(repository, unit, [each for each in found.values() if each.is_output], accepts=accepts)
    for file in found.values():
        fingerprint = None
        if remote_files.is_local_path(file.path):
            fingerprint = _fingerprint_if_changed(file)
        else:
            with suppress(*[StorageUnavailable] * accepts):  # That server may be gone for good.
                fingerprint = remote_files.fingerprint_if_changed(worker, unit, params, file)
        if fingerprint is None:
            continue
        if file.is_output and not accepts:
            _check_output(repository, file, root_id)
            continue
        if not accepts:
            raise InputError(
                f"{file.path} has changed since step {file.step_name!r} of job {file.job_name!r} read it, in "
                f"execution {file.execution_id}. A restart does not read it again. Put the earlier file back "
                "and restart. Or keep the results of the earlier file and leave the new content unread: `celery -A APP "
                f"batch restart {root_id} --accept-changed-files`, or restart(accept_changed_files=True). To read the "
                "new file, undo what the job has written and launch with --new, which runs every step again."
            )
        missing_outputs.store_fingerprint(repository, file, fingerprint)


def _check_output(repository: Repository, output: FileRecord, root_id: int) -> None:
    """Refuse an output that another run has replaced. The job's later steps and the user may change it."""
    with repository.read() as connection:
        other = step_files.later_writer(connection, output)
    if other is not None:
        raise InputError(
            f"{output.path} was written by step {output.step_name!r} in execution {output.execution_id}, and has since "
            f"been replaced by {other}. The remaining steps would use that run's file. Put the earlier file back and "
            f"restart. Or go on with the file as it is: `celery -A APP batch restart {root_id} "
            "--accept-changed-files`, or restart(accept_changed_files=True). To keep the output of every run, put a "
            "parameter into the path."
        )


def _unchecked_steps(graph: Graph, position: Position, ran: set[str], unit: Unit) -> set[str]:
    """The steps that this restart has passed over, and whose files no step on this queue has checked yet.

    A file is checked only once, so that the job's later steps may rewrite it. It is checked once for each queue,
    because the workers of another queue may see other files.
    """
    reached = {name: step for name, step in position["steps"].items() if step["run"] == position["run"]}
    completed = {name: step["order"] for name, step in reached.items() if step["status"] == Status.COMPLETED}
    on_this_queue = [name for name in ran & completed.keys() if graph["steps"][name].get("queue") == unit.queue]
    checked_up_to = max((completed[name] for name in on_this_queue), default=0)
    passed_over = [name for name in completed.keys() - ran if completed[name] > checked_up_to]
    return {inner for name in passed_over for inner in step_files.steps_within(graph, name)}


def _fingerprint_if_changed(file: FileRecord) -> str | None:
    """None for a file that is missing or unreadable too. It may have been archived, or be on another machine."""
    if not os.path.isfile(file.path) or fingerprints.holds(file.path, [file.fingerprint]):
        return None
    return fingerprints.of_path(file.path)
